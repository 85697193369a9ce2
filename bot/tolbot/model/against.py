"""What replaying a check on another commit's code showed."""

from msgspec import Struct

from tolbot.model.entries import Amount
from tolbot.model.suspects import Suspects


class Against(Struct, frozen=True):
    """Whether a commit's code gives a check the same float64 result. None if that is unknown."""

    commit: str
    same_math: bool | None


class BaseComparison(Struct, kw_only=True, omit_defaults=True):
    """The stored result of `tolbot run --against` for one check."""

    commit: str
    same_math: bool | None
    explanation: str
    suspects: Suspects = []
    # With the same mathematics: the greatest errors of both runs against float64, added.
    rounding: Amount | None = None
