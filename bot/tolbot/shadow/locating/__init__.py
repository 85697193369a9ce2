"""Finds the line behind a difference that is not rounding: matches the sides' values, and tries small edits."""
