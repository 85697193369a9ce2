"""Seeds random number generators, so that every process draws the same inputs for a test."""
