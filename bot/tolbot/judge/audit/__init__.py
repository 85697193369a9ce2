"""Finds tolerances that can shrink, entries that match nothing, and checks that cannot fail."""
