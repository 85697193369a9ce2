"""Chooses what `tolbot apply` writes, and edits tolerances in test code."""
