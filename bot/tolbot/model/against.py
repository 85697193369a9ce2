"""What replaying a check on another commit's code showed."""

from typing import Annotated

from msgspec import Meta, Struct

from tolbot.model.entries import Amount
from tolbot.model.stats import Count

MAX_SUSPECTS = 3


class Suspect(Struct, frozen=True):
    """A line that may have caused a finding. `module` is the path in `named_modules()`, if any."""

    file: str
    line: Count
    module: str | None
    # A code from `docs/findings.md`. A plain string, so that any release can read it.
    evidence: str
    text: str


class Against(Struct, frozen=True):
    """Whether a commit's code gives a check the same float64 result. None if that is unknown."""

    commit: str
    same_math: bool | None


class BaseComparison(Struct, kw_only=True, omit_defaults=True):
    """The stored result of `tolbot run --against` for one check."""

    commit: str
    same_math: bool | None
    explanation: str
    # The best first.
    suspects: Annotated[list[Suspect], Meta(max_length=MAX_SUSPECTS)] = []
    # With the same mathematics: the greatest errors of both runs against float64, added.
    rounding: Amount | None = None
