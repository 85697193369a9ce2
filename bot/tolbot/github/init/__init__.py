"""Writes and updates the workflows for `tolbot init`."""
