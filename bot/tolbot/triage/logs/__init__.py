"""Failures from CI logs and JUnit XML, read as a stream: bytes, text, sections, messages."""
