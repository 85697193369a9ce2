"""Judges a pull request, and keeps its comment and status up to date."""
