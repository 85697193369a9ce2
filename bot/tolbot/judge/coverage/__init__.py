"""Finds the targets, shards and tests that should have reported and did not."""
