"""Turns a CI log into findings. It needs no torch."""
