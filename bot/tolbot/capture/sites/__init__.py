"""Decides from the stack and the source whether a comparison is a check, and what it is called."""
