"""What the shadow concludes about one check on one input."""

from tolbot.model.causes import Cause
from tolbot.model.diagnosis import ErrorAttribution
from tolbot.model.reasons import Reason


class Verdict(ErrorAttribution, kw_only=True):
    cause: Cause
    # None for rounding that nothing speaks against.
    reason: Reason | None = None
    explanation: str
    # The greatest difference of the call that the explanation is about.
    max_abs: float = 0.0


_OPENINGS = {
    Cause.UNVERIFIED: "The cause is unverified: ",
    Cause.LOGIC: "Not rounding: ",
    Cause.UNSTABLE: "An unstable formula: ",
    Cause.ROUNDING: "No tolerance is suggested: ",
    Cause.EXCESS: "More error than rounding explains: ",
}


def because(reason: Reason, found: str) -> Verdict:
    """`found` completes the opening words of the reason's cause, if it has some."""
    return Verdict(cause=reason.cause, reason=reason, explanation=f"{_OPENINGS.get(reason.cause, '')}{found}.")


def graver(one: Verdict, other: Verdict) -> Verdict:
    """The one that supports less; `one` if they are alike."""
    if one.cause.is_rounding and other.cause.is_rounding:
        return other if other.reason and not one.reason else one
    return one if one.cause.rank <= other.cause.rank else other
