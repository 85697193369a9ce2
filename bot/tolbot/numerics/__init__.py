"""Number formats, the kinds of check, and how a tolerance is sized. Nothing here imports torch."""
