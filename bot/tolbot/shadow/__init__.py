"""Inside a replay process: records a test's operators, then works out in float64 what rounding explains."""
