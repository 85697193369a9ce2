"""Runs failing tests again on request, in a replay process."""
