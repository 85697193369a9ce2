"""What the shadow concludes about one check on one input."""

from tolbot.model.causes import Cause
from tolbot.model.diagnosis import ErrorAttribution
from tolbot.model.reasons import Reason


class Verdict(ErrorAttribution, kw_only=True):
    cause: Cause
    # Why no tolerance is suggested. None for verified rounding.
    reason: Reason | None = None
    explanation: str
    # The greatest absolute difference of the call that the explanation is about.
    max_abs: float = 0.0
    # An operand holds stored values, which may fit no other input.
    has_stored_operand: bool = False


_OPENINGS = {
    Cause.UNVERIFIED: "The cause is unverified: ",
    Cause.LOGIC: "Not rounding: ",
    Cause.UNSTABLE: "An unstable formula: ",
    Cause.ROUNDING: "No tolerance is suggested: ",
    Cause.TIE: "A near tie: ",
    Cause.EXCESS: "More error than rounding explains: ",
}


def because(reason: Reason, message: str) -> Verdict:
    """Returns a verdict for `reason`. `message` follows its cause's opening words, if any, and gets a full stop."""
    return Verdict(cause=reason.cause, reason=reason, explanation=f"{_OPENINGS.get(reason.cause, '')}{message}.")


def as_a_clause(verdict: Verdict) -> str:
    """Returns the message that `because` was given."""
    return verdict.explanation.removeprefix(_OPENINGS.get(verdict.cause, "")).removesuffix(".")


def more_severe(first: Verdict, second: Verdict) -> Verdict:
    """Returns the more severe verdict, or else `first`. Rounding with a reason outranks rounding without one."""
    if first.cause.is_rounding and second.cause.is_rounding:
        return second if second.reason and not first.reason else first
    if {first.cause, second.cause} == {Cause.TIE, Cause.UNVERIFIED}:  # A tie must not excuse what is unknown.
        return first if second.cause is Cause.TIE else second
    return first if first.cause.rank <= second.cause.rank else second
