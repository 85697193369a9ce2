"""The causes that a finding can have, and the one table of what each cause means."""

from enum import Enum, StrEnum, auto
from typing import Literal, NamedTuple


class Subject(Enum):
    """What a finding is about."""

    ABSENCE = auto()  # A result that is missing.
    COMPARISON = auto()  # A check that fails.
    ERROR = auto()  # A test that fails in another way.
    CHANGE = auto()  # A change from the base, or from an entry's evidence.
    AUDIT = auto()  # A check that is too weak, or an entry that is out of date.


class CauseTraits(NamedTuple):
    """How the policy and the reports treat one cause."""

    subject: Subject
    # What a headline calls such findings: singular and plural.
    headline_labels: tuple[str, str]
    # The most that the policy may grant for a failure of this cause.
    offer: Literal["suggestion", "candidate"] | None = None
    # Diagnosis can conclude it from a finite difference, so an undiagnosed failure may have this cause.
    diagnosed: bool = False
    # Its error has a steady size. An approval of it lapses when that size changes.
    steady_error: bool = False
    # What a table's cell calls it. The default is the cause's name.
    label: str | None = None
    # What follows "loosening hides" in that cell. The default is `label`.
    hidden_label: str | None = None
    # The cause that results files store in its place, since an earlier reporter refuses a cause that it doesn't know.
    stored_as: "Cause | None" = None


class Cause(StrEnum):
    """Why a finding needs attention. Members are listed worst first."""

    MISSING = "missing"
    LOGIC = "logic"
    EXCESS = "excess"
    UNSTABLE = "unstable"
    NONFINITE = "nonfinite"
    NONDETERMINISTIC = "nondeterministic"
    EXACT = "exact"
    TIE = "tie"
    ERROR = "error"
    UNVERIFIED = "unverified"
    DRIFT = "drift"
    LOOSENED = "loosened"
    NOISE = "noise"
    REFERENCE = "reference"
    ROUNDING = "rounding"
    BLIND = "blind"
    STALE = "stale"
    SLACK = "slack"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """Reads an unknown cause as `unverified`, since a newer runner may know more causes."""
        return cls.UNVERIFIED

    @property
    def traits(self) -> CauseTraits:
        return TRAITS[self]

    @property
    def rank(self) -> int:
        """Returns the cause's position in the list, where 0 is the worst."""
        return _RANKS[self]

    @property
    def is_rounding(self) -> bool:
        """Returns whether the failure is verified as rounding, in the code under test or in the reference."""
        return TRAITS[self].offer == "suggestion"


_NOT_ROUNDING = "failure that isn't rounding", "failures that aren't rounding"
_TO_REVIEW = "tolerance change to review", "tolerance changes to review"
_FAILS = CauseTraits(Subject.COMPARISON, _NOT_ROUNDING)
_DIFFERS = _FAILS._replace(diagnosed=True, steady_error=True)

TRAITS = {
    Cause.MISSING: CauseTraits(Subject.ABSENCE, ("missing result", "missing results")),
    Cause.LOGIC: _DIFFERS._replace(
        label="not rounding: differs in float64 too", hidden_label="a difference that isn't rounding"
    ),
    Cause.EXCESS: _DIFFERS._replace(label="more error than rounding explains"),
    Cause.UNSTABLE: _DIFFERS._replace(
        headline_labels=("unstable formula", "unstable formulas"),
        offer="candidate",
        label="an unstable formula",
        stored_as=Cause.UNVERIFIED,
    ),
    Cause.NONFINITE: _FAILS._replace(label="NaN or infinity"),
    Cause.NONDETERMINISTIC: _FAILS._replace(label="two identical runs differ", hidden_label="runs that differ"),
    Cause.EXACT: _FAILS._replace(label="an exact comparison", hidden_label="a failed exact comparison"),
    Cause.TIE: CauseTraits(
        Subject.COMPARISON, ("near tie", "near ties"), label="a near tie", stored_as=Cause.UNVERIFIED
    ),
    Cause.ERROR: CauseTraits(Subject.ERROR, ("error", "errors")),
    Cause.UNVERIFIED: _DIFFERS._replace(
        headline_labels=("unverified failure", "unverified failures"),
        offer="candidate",
        hidden_label="an unverified failure",
    ),
    Cause.DRIFT: CauseTraits(
        Subject.CHANGE, ("check that lost accuracy", "checks that lost accuracy"), steady_error=True
    ),
    Cause.LOOSENED: CauseTraits(Subject.CHANGE, _TO_REVIEW),
    Cause.NOISE: CauseTraits(
        Subject.COMPARISON, ("limit to review", "limits to review"), label="within the score's noise"
    ),
    Cause.REFERENCE: _DIFFERS._replace(headline_labels=_TO_REVIEW, offer="suggestion"),
    Cause.ROUNDING: _DIFFERS._replace(headline_labels=_TO_REVIEW, offer="suggestion"),
    Cause.BLIND: CauseTraits(Subject.AUDIT, ("check that can miss a bug", "checks that can miss a bug")),
    Cause.STALE: CauseTraits(Subject.AUDIT, ("stale entry", "stale entries")),
    Cause.SLACK: CauseTraits(Subject.AUDIT, ("needlessly loose tolerance", "needlessly loose tolerances")),
}
_RANKS = {cause: rank for rank, cause in enumerate(Cause)}
