"""The kinds of step that can run again in float64."""
