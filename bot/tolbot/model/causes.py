"""Why a finding needs attention, and the one table of what each cause means."""

from enum import Enum, StrEnum, auto
from typing import Literal, NamedTuple


class Subject(Enum):
    """What a finding is about."""

    ABSENCE = auto()
    COMPARISON = auto()  # One that fails.
    ERROR = auto()  # A test that fails in another way.
    CHANGE = auto()  # Against the base, or against an entry's evidence.
    AUDIT = auto()


class CauseTraits(NamedTuple):
    subject: Subject
    # How a headline counts it: one, and many.
    counted: tuple[str, str]
    # The most that the policy may grant for a failure of this cause.
    offer: Literal["suggestion", "candidate"] | None = None
    # Replays conclude it of a finite difference, so an undiagnosed one may have this cause.
    diagnosed: bool = False
    # Its error has a steady size. An approval of it lapses when that size changes.
    steady: bool = False
    # For a table's cell, and after "loosening hides". By default the cause's name, and those words.
    words: str | None = None
    hidden: str | None = None
    # What results hold in its place, since an earlier reporter refuses a cause that it doesn't know.
    stored_as: "Cause | None" = None


class Cause(StrEnum):
    """Listed worst first."""

    MISSING = "missing"
    LOGIC = "logic"
    EXCESS = "excess"
    UNSTABLE = "unstable"
    NONFINITE = "nonfinite"
    NONDETERMINISTIC = "nondeterministic"
    EXACT = "exact"
    ERROR = "error"
    UNVERIFIED = "unverified"
    DRIFT = "drift"
    LOOSENED = "loosened"
    REFERENCE = "reference"
    ROUNDING = "rounding"
    BLIND = "blind"
    STALE = "stale"
    SLACK = "slack"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """A newer runner may know more causes."""
        return cls.UNVERIFIED

    @property
    def traits(self) -> CauseTraits:
        return TRAITS[self]

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def is_rounding(self) -> bool:
        return TRAITS[self].offer == "suggestion"


_FAULT = "failure that isn't rounding", "failures that aren't rounding"
_TO_REVIEW = "tolerance change to review", "tolerance changes to review"
_FAILS = CauseTraits(Subject.COMPARISON, _FAULT)
_DIFFERS = _FAILS._replace(diagnosed=True, steady=True)

TRAITS = {
    Cause.MISSING: CauseTraits(Subject.ABSENCE, ("missing result", "missing results")),
    Cause.LOGIC: _DIFFERS._replace(
        words="not rounding: differs in float64 too", hidden="a difference that isn't rounding"
    ),
    Cause.EXCESS: _DIFFERS._replace(words="more error than rounding explains"),
    Cause.UNSTABLE: _DIFFERS._replace(
        counted=("unstable formula", "unstable formulas"),
        offer="candidate",
        words="an unstable formula",
        stored_as=Cause.UNVERIFIED,
    ),
    Cause.NONFINITE: _FAILS._replace(words="NaN or infinity"),
    Cause.NONDETERMINISTIC: _FAILS._replace(words="two identical runs differ", hidden="runs that differ"),
    Cause.EXACT: _FAILS._replace(words="an exact comparison", hidden="a failed exact comparison"),
    Cause.ERROR: CauseTraits(Subject.ERROR, ("error", "errors")),
    Cause.UNVERIFIED: _DIFFERS._replace(
        counted=("unverified failure", "unverified failures"), offer="candidate", hidden="an unverified failure"
    ),
    Cause.DRIFT: CauseTraits(Subject.CHANGE, ("check that lost accuracy", "checks that lost accuracy"), steady=True),
    Cause.LOOSENED: CauseTraits(Subject.CHANGE, _TO_REVIEW),
    Cause.REFERENCE: _DIFFERS._replace(counted=_TO_REVIEW, offer="suggestion"),
    Cause.ROUNDING: _DIFFERS._replace(counted=_TO_REVIEW, offer="suggestion"),
    Cause.BLIND: CauseTraits(Subject.AUDIT, ("blind check", "blind checks")),
    Cause.STALE: CauseTraits(Subject.AUDIT, ("stale entry", "stale entries")),
    Cause.SLACK: CauseTraits(Subject.AUDIT, ("slack tolerance", "slack tolerances")),
}
_RANKS = {cause: rank for rank, cause in enumerate(Cause)}
