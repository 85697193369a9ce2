"""All that crosses between the parent and its pytest processes. Needs no torch."""
