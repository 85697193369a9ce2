"""Fetches the results of workflow runs, and tracks what is missing and what was approved."""
