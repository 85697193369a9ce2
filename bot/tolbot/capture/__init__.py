"""Inside the test's process: sees each comparison, names it and measures it. It is no pytest plugin."""
