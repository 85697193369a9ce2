"""Compares results and tolerances with those of the base branch."""
