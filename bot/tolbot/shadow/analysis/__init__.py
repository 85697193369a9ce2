"""Runs a record again, exactly or with rounding, and gathers the evidence."""
