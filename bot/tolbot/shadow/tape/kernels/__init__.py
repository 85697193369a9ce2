"""The kinds of kernel that can be re-executed in float64."""
