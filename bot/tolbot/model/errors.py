"""Errors that a user can act on. Each message names the file, the place and the remedy."""

from collections.abc import Sequence

from tolbot.model.text import terminal


class TolbotError(Exception):
    exit_code = 2

    def __init__(self, message: str, quoted: Sequence[str] = ()) -> None:
        """Takes the message, and in `quoted` any lines of another program's output to show below it."""
        self._lines = [message, *(f"  | {line}" for line in quoted)]
        super().__init__("\n".join(self._lines))

    def for_terminal(self) -> str:
        """Returns the error as a terminal or a CI log should show it: one line, then the lines that it quotes."""
        return "tolbot: " + "\n".join(map(terminal, self._lines))


class InputError(TolbotError):
    """Bad usage, or a file that cannot be read or written."""

    @classmethod
    def of(cls, error: OSError, place: str) -> "InputError":
        """Converts an `OSError`. The message names `place` if the error names no file."""
        return cls(f"{error.filename or place}: {error.strerror or error}. Check the space and the permissions there.")


class NothingMeasuredError(TolbotError):
    """The device is absent, no test was collected or no check was seen."""

    exit_code = 3
