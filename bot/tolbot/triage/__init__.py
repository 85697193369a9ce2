"""A CI log in, findings out. Needs no torch."""
