"""Finds on the tape the step where a NaN, an infinity or a difference between two replays begins."""
