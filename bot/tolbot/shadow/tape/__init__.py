"""The record of what a test computed."""
