"""Decides whether the few numbers in a failure message leave rounding possible, and what tolerance would pass."""

import math
from typing import NamedTuple

from tolbot.model.causes import Cause
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason, default_reason
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.numerics.sizing import size_tolerance
from tolbot.numerics.thresholds import MARGIN
from tolbot.triage.logs.records import Message

# An error of this fraction of a value counts as being as large as the value.
AS_LARGE = 0.3
# The largest multiplier that dynamo itself ever allows.
LARGEST_MULTIPLIER = 10
# An error of up to this many times atol is a near miss.
NARROW = 10


class RoundingLimits(NamedTuple):
    """How much error is plausible as rounding at one precision."""

    # The largest error, as a fraction of the value, that this precision plausibly gives.
    share: float
    # An error that is small whatever the test, taking values to be near 1.
    small: float


_LOW_PRECISION, _SINGLE, _DOUBLE = RoundingLimits(0.05, 1e-3), RoundingLimits(0.01, 1e-3), RoundingLimits(1e-3, 1e-4)
# The reason for a cause that a message's wording implies, where the cause's default reason would be wrong.
_REASON_FOR_CAUSE = {Cause.UNVERIFIED: Reason.FROM_A_LOG, Cause.EXCESS: Reason.LARGE_IN_LOG}


class Ruling(NamedTuple):
    """The conclusion about one message: a reason code, an explanation, and any tolerance that would pass."""

    reason: Reason
    why: str
    proposed: Tolerance | None = None

    @property
    def cause(self) -> Cause:
        return self.reason.cause


def assess_message(message: Message, dtype: str | None) -> Ruling:
    """Returns the ruling on one message. It proposes a tolerance only if the error may be rounding."""
    errors = (message.max_abs, message.rmse, message.ref_rmse)
    if message.cause is not Cause.EXACT and not all(error is None or math.isfinite(error) for error in errors):
        return Ruling(Reason.NONFINITE, "Actual or expected is NaN or infinite.")
    if message.cause:
        return Ruling(_REASON_FOR_CAUSE.get(message.cause) or default_reason(message.cause), message.why or "")
    if message.rmse is not None:
        return _ratio_rule(message.rmse, message)
    if message.atol == 0 and message.rtol == 0:
        return Ruling(Reason.EXACT, "The comparison is exact: both tolerances are zero.")
    if not message.max_abs:
        return Ruling(Reason.FROM_A_LOG, "The log doesn't give the greatest absolute difference.")
    if dtype and dtype.startswith(("int", "uint", "bool")) and message.max_abs.is_integer():
        return Ruling(Reason.EXACT, "The operands are integers.")
    limits = _limits(message, dtype)
    return _too_large(message.max_abs, message, limits) or _propose(message.max_abs, message, limits)


def _ratio_rule(rmse: float, message: Message) -> Ruling:
    """Rules on a message that gives the RMS errors of the result and of the reference against float64."""
    # dynamo prints five decimals, so a reference error of zero is anything below this.
    ratio = rmse / (message.ref_rmse or 5e-6)
    if ratio > LARGEST_MULTIPLIER:
        times = f"{ratio:.3g}" if message.ref_rmse else f"over {ratio:.3g}"
        return Ruling(Reason.LARGE_IN_LOG, f"The error against float64 is {times} times the reference's.")
    if not message.ref_rmse or ratio <= (message.multiplier or 1):
        return Ruling(Reason.FROM_A_LOG, "The errors are too small for the five decimals that the log prints.")
    proposed = size_tolerance([RequiredTolerance(min(MARGIN * ratio, LARGEST_MULTIPLIER))], Tolerance(multiplier=0))
    return Ruling(Reason.FROM_A_LOG, f"The error against float64 is {ratio:.3g} times the reference's.", proposed)


def _limits(message: Message, dtype: str | None) -> RoundingLimits:
    """Returns the limits for the dtype. A loose tolerance also counts as low precision, which its author expected."""
    if dtype in ("float16", "bfloat16", "complex32") or max(message.atol or 0, message.rtol or 0) >= 1e-3:
        return _LOW_PRECISION
    return _DOUBLE if dtype in ("float64", "complex128") else _SINGLE


def _least_value(error: float, message: Message) -> float:
    """Returns a lower bound on the magnitude of the value at which the error is greatest."""
    if message.value is not None:
        return message.value
    # numpy leaves expected zeros out of its relative difference, which can then be too small to have failed.
    if message.max_rel and message.max_rel > (message.rtol or 0):
        return error / message.max_rel
    return 0.0


def _too_large(error: float, message: Message, limits: RoundingLimits) -> Ruling | None:
    """Returns a ruling with no proposal if the error is too large to pass for rounding, and else None."""
    if message.scaled and error <= NARROW * (message.atol or 0):
        return None
    if message.peak is not None:
        return _against_peak(error, message.peak, message, limits)
    value = _least_value(error, message)
    if error <= limits.share * value or _is_plausible_near_zero(error, value, message, limits):
        return None
    known = max(value, message.largest or 0)
    if error < AS_LARGE * known:
        return Ruling(Reason.FROM_A_LOG, f"An error of {error:.3g} at values near {known:.3g} is large for rounding.")
    if message.value is not None or message.largest:
        return Ruling(Reason.LARGE_IN_LOG, f"The error, {error:.3g}, is as large as the values ({known:.3g}).")
    if (value or message.max_rel == math.inf) and (error >= 0.5 or _mismatched_fraction(message) > 0.5):
        return Ruling(
            Reason.LARGE_IN_LOG, f"The error reaches {error:.3g}, and in some elements it is as large as the value."
        )
    return Ruling(Reason.FROM_A_LOG, f"The error is {error:.3g}, and the log doesn't show how large the values are.")


def _against_peak(error: float, peak: float, message: Message, limits: RoundingLimits) -> Ruling | None:
    """Does the work of `_too_large` for a message that gives the largest expected magnitude, `peak`.

    Most values may be far below the peak, so the test's own tolerance bounds the error and its mean too.
    """
    if error >= AS_LARGE * peak:
        return Ruling(Reason.LARGE_IN_LOG, f"The error, {error:.3g}, is as large as the values ({peak:.3g}).")
    atol, rtol = message.atol or 0, message.rtol or 0
    small = error <= min(limits.share * peak, max(100 * atol, limits.small * peak))
    if small and (message.mean_abs or 0) <= atol + rtol * peak:
        return None
    return Ruling(Reason.FROM_A_LOG, f"An error of {error:.3g} at values up to {peak:.3g} is large for rounding.")


def _mismatched_fraction(message: Message) -> float:
    """Returns the fraction of elements that mismatch, or 0 if the message doesn't say."""
    return (message.mismatched or 0) / message.total if message.total else 0.0


def _is_plausible_near_zero(error: float, value: float, message: Message, limits: RoundingLimits) -> bool:
    """Returns whether a large relative error is plausible as rounding at a value near zero.

    Rounding gives large relative errors where terms cancel. The rest of the tensor must then look right.
    """
    near_miss = error <= NARROW * (message.atol or 0)
    if not message.total or message.total == 1:
        if message.value is None:
            return error <= limits.small or (near_miss and error <= 1)
        return error <= (limits.small if near_miss or value == 0 else limits.small / 1000)
    share = _mismatched_fraction(message)
    if share > 0.5:
        wrong = message.max_rel == 1 or (message.largest is not None and error >= AS_LARGE * message.largest > 0)
        return not wrong and error <= (limits.small if share < 0.9 else limits.small / 100)
    worst_is_zero = message.max_rel == 1 and message.value is not None
    return (near_miss or not worst_is_zero) and _is_like_other_elements(error, value, message, limits)


def _is_like_other_elements(error: float, value: float, message: Message, limits: RoundingLimits) -> bool:
    """Returns whether the greatest error is in line with the elements that pass.

    Rounding touches every element, so where most pass, the worst cannot be far beyond the tolerance.
    """
    atol, rtol, scale = message.atol or 0, message.rtol or 0, max(1, message.largest or 0)
    if error <= limits.small * scale or error <= min(_LOW_PRECISION.share * scale, 100 * (atol + rtol * scale)):
        return True
    if _mismatched_fraction(message) > 0.05 or error > NARROW * atol:
        return False
    return error <= 0.25 or error < AS_LARGE * value or (message.value is None and error <= min(3 * atol, 1))


def _propose(error: float, message: Message, limits: RoundingLimits) -> Ruling:
    """Sizes a tolerance for an error that may be rounding, if the message gives the tolerance that it failed."""
    atol, rtol, relative = message.atol, message.rtol, message.max_rel
    why = "The error may be rounding."
    if rtol is None and (atol is not None or (message.truncated and message.inexact)):
        atol, rtol, why = atol or 0, 0, f"{why} The message ends before its rtol: add the test's own to the candidate."
    if atol is None or rtol is None or not math.isfinite(atol + rtol):
        return Ruling(Reason.FROM_A_LOG, "The error may be rounding, but the log doesn't give the tolerance.")
    # Half, because some messages round the tolerance that they print.
    if error < atol / 2 or error > 1e300:
        return Ruling(Reason.FROM_A_LOG, "The numbers in the log don't explain the failure.")
    relative = relative if rtol and relative and rtol < relative <= limits.share else math.inf
    required = RequiredTolerance(MARGIN * max(error, atol), MARGIN * relative)
    return Ruling(Reason.FROM_A_LOG, why, size_tolerance([required], Tolerance(atol, rtol)))
