"""Judges scores by their history on the default branch."""
