"""Carries out the commands that people write in comments."""
