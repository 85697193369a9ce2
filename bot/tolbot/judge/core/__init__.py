"""Decides which checks pass under today's tolerances, and assembles the report."""
