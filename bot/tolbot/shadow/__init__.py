"""Shadow execution: records a test's operators in a replay, then runs them in float64 to explain its failures."""
