"""The rules that turn the measurements of a failing comparison into a verdict."""
