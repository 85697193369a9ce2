"""Tensor statistics and utilities that several packages use inside the test's process."""
