"""The limit on the memory that a diagnosis may use on top of the test's own."""


class OverBudgetError(Exception):
    """Raised when a diagnosis needs more memory than its budget has left."""


class Budget:
    """The number of bytes that a diagnosis may still allocate."""

    def __init__(self, size: float) -> None:
        self.available = size

    def spend(self, size: float) -> None:
        """Deducts `size` bytes, for memory that is kept until the test ends."""
        self.ensure_available(size)
        self.available -= size

    def ensure_available(self, size: float) -> None:
        """Raises unless `size` bytes are left. Deducts nothing, so it suits memory that one step needs briefly."""
        if size > self.available:
            raise OverBudgetError
