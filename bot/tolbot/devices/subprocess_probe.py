"""Queries an accelerator without initialising it in this process, after which a test that forks could not use it."""

import os
import signal
import warnings
from collections.abc import Callable
from typing import TypeVar

import msgspec

from tolbot.model.errors import NothingMeasuredError

T = TypeVar("T")
_SECONDS_TO_ANSWER = 120


def probe_in_subprocess(query: Callable[[], T], kind: type[T]) -> T:
    """Calls `query` in a forked child and returns its result.

    If that fails, it calls `query` here: forks are then of no use to tests either, and the error is wanted here.
    """
    if not hasattr(os, "fork"):
        return query()
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python warns about threads, which the child doesn't need.
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SECONDS_TO_ANSWER)
            os.write(writing, msgspec.json.encode(query()))
        finally:
            os._exit(0)
    os.close(writing)
    # Don't read to the end of the file: a vendor's helper process may keep the pipe open.
    answer = os.read(reading, 1 << 16)
    os.close(reading)
    os.waitpid(child, 0)
    return msgspec.json.decode(answer, type=kind) if answer else query()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def startup_error(device: str, error: BaseException, tool: str) -> NothingMeasuredError:
    """Returns the error for a device that is listed but fails to initialise. `tool` is the vendor's status command."""
    return NothingMeasuredError(
        f"--device {device}: it is listed, but does not start: {first_line(error)}. Check with `{tool}` that it is "
        "healthy and that no other process holds it, and that the driver suits this torch."
    )
