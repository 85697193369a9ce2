"""Reports on the default branch and on merge groups."""
