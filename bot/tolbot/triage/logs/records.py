"""What a log says about a failure. The readers fill these in."""

from typing import Literal

from msgspec import Struct

from tolbot.model.causes import Cause
from tolbot.model.findings import Counts

Runner = Literal["pytest", "unittest", "gtest", "dynamo"]


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One failed comparison. What the text doesn't state is None."""

    mismatched: int | None = None
    total: int | None = None
    max_abs: float | None = None
    max_rel: float | None = None
    atol: float | None = None
    rtol: float | None = None
    rmse: float | None = None
    ref_rmse: float | None = None
    multiplier: float | None = None
    # The magnitude of the expected value where the difference is greatest, and of the largest one printed.
    value: float | None = None
    largest: float | None = None
    # Over the whole tensors: the largest expected magnitude, and the mean absolute difference.
    peak: float | None = None
    mean_abs: float | None = None
    dtype: str | None = None
    # The comparison is known to have a tolerance.
    inexact: bool = False
    # The text ends early, after the greatest absolute difference.
    truncated: bool = False
    # The library sized the tolerance to the computation, so it shows how large rounding may be.
    scaled: bool = False
    # It comes from dynamo, which logs its numbers apart from the failure that they belong to.
    dynamo: bool = False
    # Where the wording alone rules a tolerance out: the cause, and the reason in words.
    cause: Cause | None = None
    why: str | None = None
    # The test that the message itself names.
    test: str | None = None


class LoggedFailure(Struct, frozen=True, kw_only=True):
    """A failed test, with each distinct comparison that it reported."""

    test: str | None = None
    runner: Runner = "pytest"
    messages: tuple[Message, ...] = ()
    # The exception's first line, for a failure that is not a comparison.
    error: str | None = None
    file: str | None = None
    line: int | None = None
    device: str | None = None
    # How attempts at the same test differed.
    unrepeatable: str | None = None
    # Why the messages may not be what failed this test, which rules out a candidate.
    caveat: str | None = None


class Log(Struct, kw_only=True):
    """The failures and counts that were read from one log or JUnit file."""

    source: str
    failures: list[LoggedFailure]
    # The sum of the test runners' own closing counts.
    counts: Counts
    # Whether every run that began also ended with such a count.
    complete: bool
    notes: list[str] = []
