"""Number formats, the kinds of check, and sizing a tolerance. Needs no torch."""
