"""Scores, such as an accuracy that a test holds against a limit, and their history."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tolbot.model.spans import SourceSpan
from tolbot.model.stats import Count, JsonFloat

HISTORY_LENGTH = 50
Side = Literal["at-least", "at-most", "around"]


class Score(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A plain number, and the constant that a test holds it against."""

    value: JsonFloat
    side: Side
    # For `around` it is the baseline, and the check's tolerance gives the limits.
    limit: float
    # The number in test code that an edit of the limit would change, and how far the limit moves if that grows by 1.
    number: SourceSpan | None = None
    slope: float = 1.0


class PastValue(Struct, frozen=True, array_like=True):
    """A score's value in one earlier run."""

    commit: str | None
    value: float


class ScoreHistory(Struct, kw_only=True, omit_defaults=True):
    """One score's values in earlier runs of one target, the oldest first."""

    test: str
    check: str
    # Which of the check's scores it is, where a loop has several.
    position: Count = 0
    values: Annotated[list[PastValue], Meta(max_length=HISTORY_LENGTH)]
    # How many runs have gone by since the last value.
    missed: Count = 0
