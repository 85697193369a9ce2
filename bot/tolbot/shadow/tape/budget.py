"""The memory that a diagnosis may take beyond the test's own."""


class OverBudgetError(Exception):
    pass


class Budget:
    def __init__(self, size: float) -> None:
        self._left = size

    def spend(self, size: float) -> None:
        """For what is kept to the end of the test."""
        self.afford(size)
        self._left -= size

    def afford(self, size: float) -> None:
        """For what one step needs while it runs."""
        if size > self._left:
            raise OverBudgetError
