"""Re-executes the tape, in float64 or with rounding, and gathers the evidence that the rules judge."""
