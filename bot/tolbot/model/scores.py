"""Scores, such as an accuracy that a test holds against a limit, and their history."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tolbot.model.spans import SourceSpan
from tolbot.model.stats import Count, JsonFloat

# The `comparator` of an inequality that is a check only for its score.
SCORE = "score"
HISTORY_LENGTH = 50
# A check that is called more often than this is a loop over data. Of its later calls, only a failing one is kept.
MAX_SCORES_PER_CHECK = 64
Side = Literal["at-least", "at-most", "around"]


class Score(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A plain number, and the constant that a test holds it against."""

    # The number's expression, as the test writes it.
    name: str
    # In a loop, the names that it is at, such as a task's.
    label: str = ""
    value: JsonFloat
    passed: bool = True
    side: Side
    # For `around` it is the baseline, and the check's tolerance gives the limits.
    limit: float
    # The number in test code that sets the limit, and how far a limit moves outward if that number grows by 1.
    number: SourceSpan | None = None
    slope: float = 1.0


class Limits(Struct, frozen=True):
    """The range in which a score passes. None means that there is no limit on that side."""

    low: float | None
    high: float | None

    def __post_init__(self) -> None:
        if not any(self.sides):
            raise ValueError("a score needs a limit")

    @property
    def sides(self) -> tuple[bool, bool]:
        return self.low is not None, self.high is not None

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"at most {self.high:.6g}" if self.low is None else f"at least {self.low:.6g}"
        return f"between {self.low:.6g} and {self.high:.6g}"

    def margin(self, value: float) -> float:
        """Returns how far the value is inside the nearer limit. It is negative for a value outside."""
        sides = (None if self.low is None else value - self.low), (None if self.high is None else self.high - value)
        return min(side for side in sides if side is not None)


class PastValue(Struct, frozen=True, array_like=True):
    """A score's value at one commit."""

    commit: str | None
    value: float


class ScoreHistory(Struct, kw_only=True, omit_defaults=True):
    """One score's values in earlier runs of one target, the oldest first."""

    test: str
    name: str
    label: str = ""
    # The limits that it last had.
    limits: Limits
    values: Annotated[list[PastValue], Meta(max_length=HISTORY_LENGTH)]
    # The lowest and the highest mean that a full history has had. They show a slide that is too slow for `values`.
    extreme_means: tuple[PastValue, PastValue] | None = None
    # How many runs have gone by since the last value.
    missed: Count = 0


class ScoreEvidence(Struct, kw_only=True):
    """What a finding about a score rests on."""

    value: JsonFloat
    limits: Limits
    # For `loosened`, the base's limits. For `noise`, those that the edit gives.
    previous: Limits | None = None
    proposed: Limits | None = None
    history: list[PastValue] = []
    # Of the history without its outliers, once it is long enough.
    mean: float | None = None
    std: float | None = None
    # The share of runs that fail by noise alone, before and after the change of limit.
    false_alarms: tuple[float, float] | None = None
    # The smallest lasting change that fails 95% of runs after it.
    smallest_drop: float | None = None
    # The first commit of a step in the history.
    step: str | None = None
