"""Intercepts, names and measures each comparison inside the test's process. This package is not a pytest plugin."""
