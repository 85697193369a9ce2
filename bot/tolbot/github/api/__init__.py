"""Talks to GitHub's API and to the Actions runner."""
