"""The error of a check that could not be made."""


class CannotCheckError(AssertionError):
    """`check_model` has nothing sound to judge by. It fails the test, and never falls back to a weaker rule."""
