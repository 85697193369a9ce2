"""The error raised when a check cannot be made."""


class CannotCheckError(AssertionError):
    """Raised when `check_model` cannot make a valid comparison. The test fails, and no weaker rule is used."""
