"""Turns the errors that a user can act on into a message and an exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tolbot.model.errors import InputError, TolbotError


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """Exits with a one-line message and the error's exit code on a tolbot error, an OS error or a lack of memory."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except TolbotError as error:
        _stop(error)
    except OSError as error:
        _stop(InputError.of(error, "the output"))
    except MemoryError:
        _stop(InputError("ran out of memory. Check that the files are the right ones, or raise the limit on memory."))


def _stop(error: TolbotError) -> NoReturn:
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"{error.for_terminal()}\n")):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:
            # Python would try the unwritten text again as it exits, and replace the exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(error.exit_code)
