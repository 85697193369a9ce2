"""The messages between the parent process and its pytest processes. Needs no torch."""
