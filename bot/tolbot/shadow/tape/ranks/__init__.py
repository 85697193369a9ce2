"""Follows collectives into the records of the other ranks."""
