"""Reads failures from CI logs and JUnit XML as a stream: from bytes to text, to sections, to messages."""
