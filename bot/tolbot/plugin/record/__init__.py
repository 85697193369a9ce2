"""Selects the tests of a run and records each one's result."""
