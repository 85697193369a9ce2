"""Summarises the float64 steps behind a check, for `tolbot run --against`."""
