"""Whether the few figures in a failure message leave rounding possible, and the tolerance that would pass."""

import math
from typing import NamedTuple

from tolbot.model.causes import Cause
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason, usual_reason
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.numerics.sizing import size
from tolbot.numerics.thresholds import MARGIN
from tolbot.triage.logs.records import Message

# An error of this share of a value is as large as the value.
AS_LARGE = 0.3
# The largest multiplier that dynamo itself ever allows.
LARGEST_MULTIPLIER = 10
# A miss by up to this factor is narrow.
NARROW = 10


class RoundingLimits(NamedTuple):
    # The largest error, as a share of the value, that this precision plausibly gives.
    share: float
    # An error that is small whatever the test, taking values to be near 1.
    small: float


_LOW, _SINGLE, _DOUBLE = RoundingLimits(0.05, 1e-3), RoundingLimits(0.01, 1e-3), RoundingLimits(1e-3, 1e-4)
_STATED = {Cause.UNVERIFIED: Reason.FROM_A_LOG, Cause.EXCESS: Reason.LARGE_IN_LOG}


class Ruling(NamedTuple):
    reason: Reason
    why: str
    proposed: Tolerance | None = None

    @property
    def cause(self) -> Cause:
        return self.reason.cause


def rule(message: Message, dtype: str | None) -> Ruling:
    errors = (message.max_abs, message.rmse, message.ref_rmse)
    if message.cause is not Cause.EXACT and not all(error is None or math.isfinite(error) for error in errors):
        return Ruling(Reason.NONFINITE, "One side is NaN or infinite.")
    if message.cause:
        return Ruling(_STATED.get(message.cause) or usual_reason(message.cause), message.why or "")
    if message.rmse is not None:
        return _ratio_rule(message.rmse, message)
    if message.atol == 0 and message.rtol == 0:
        return Ruling(Reason.EXACT, "The comparison is exact: both tolerances are zero.")
    if not message.max_abs:
        return Ruling(Reason.FROM_A_LOG, "The log doesn't give the greatest difference.")
    if dtype and dtype.startswith(("int", "uint", "bool")) and message.max_abs.is_integer():
        return Ruling(Reason.EXACT, "The operands are integers.")
    limits = _limits(message, dtype)
    return _too_large(message.max_abs, message, limits) or _propose(message.max_abs, message, limits)


def _ratio_rule(rmse: float, message: Message) -> Ruling:
    # The figures have five decimals, so a reference error of zero is anything below this.
    ratio = rmse / (message.ref_rmse or 5e-6)
    if ratio > LARGEST_MULTIPLIER:
        times = f"{ratio:.3g}" if message.ref_rmse else f"over {ratio:.3g}"
        return Ruling(Reason.LARGE_IN_LOG, f"The error against float64 is {times} times the reference's.")
    if not message.ref_rmse or ratio <= (message.multiplier or 1):
        return Ruling(Reason.FROM_A_LOG, "The errors are too small for the five decimals that the log prints.")
    proposed = size([RequiredTolerance(min(MARGIN * ratio, LARGEST_MULTIPLIER))], Tolerance(multiplier=0))
    return Ruling(Reason.FROM_A_LOG, f"The error against float64 is {ratio:.3g} times the reference's.", proposed)


def _limits(message: Message, dtype: str | None) -> RoundingLimits:
    """A tolerance shows what precision its author expected."""
    if dtype in ("float16", "bfloat16", "complex32") or max(message.atol or 0, message.rtol or 0) >= 1e-3:
        return _LOW
    return _DOUBLE if dtype in ("float64", "complex128") else _SINGLE


def _least_value(error: float, message: Message) -> float:
    """A lower bound on the magnitude of the value at which the error is greatest."""
    if message.value is not None:
        return message.value
    # numpy leaves expected zeros out of its relative difference, which can then be too small to have failed.
    if message.max_rel and message.max_rel > (message.rtol or 0):
        return error / message.max_rel
    return 0.0


def _too_large(error: float, message: Message, limits: RoundingLimits) -> Ruling | None:
    if message.scaled and error <= NARROW * (message.atol or 0):
        return None
    if message.peak is not None:
        return _against_peak(error, message.peak, message, limits)
    value = _least_value(error, message)
    if error <= limits.share * value or _near_zero(error, value, message, limits):
        return None
    known = max(value, message.largest or 0)
    if error < AS_LARGE * known:
        return Ruling(Reason.FROM_A_LOG, f"An error of {error:.3g} at values near {known:.3g} is large for rounding.")
    if message.value is not None or message.largest:
        return Ruling(Reason.LARGE_IN_LOG, f"The error, {error:.3g}, is as large as the values ({known:.3g}).")
    if (value or message.max_rel == math.inf) and (error >= 0.5 or _failing_share(message) > 0.5):
        return Ruling(
            Reason.LARGE_IN_LOG, f"The error reaches {error:.3g}, and some elements are off by their whole size."
        )
    return Ruling(Reason.FROM_A_LOG, f"The error is {error:.3g}, and the log doesn't show how large the values are.")


def _against_peak(error: float, peak: float, message: Message, limits: RoundingLimits) -> Ruling | None:
    """Most values may be far below the peak, so the test's own tolerance bounds the error and its mean too."""
    if error >= AS_LARGE * peak:
        return Ruling(Reason.LARGE_IN_LOG, f"The error, {error:.3g}, is as large as the values ({peak:.3g}).")
    atol, rtol = message.atol or 0, message.rtol or 0
    small = error <= min(limits.share * peak, max(100 * atol, limits.small * peak))
    if small and (message.mean_abs or 0) <= atol + rtol * peak:
        return None
    return Ruling(Reason.FROM_A_LOG, f"An error of {error:.3g} at values up to {peak:.3g} is large for rounding.")


def _failing_share(message: Message) -> float:
    return (message.mismatched or 0) / message.total if message.total else 0.0


def _near_zero(error: float, value: float, message: Message, limits: RoundingLimits) -> bool:
    """Rounding gives large relative errors where terms cancel. The rest of the tensor must then look right."""
    narrow = error <= NARROW * (message.atol or 0)
    if not message.total or message.total == 1:
        if message.value is None:
            return error <= limits.small or (narrow and error <= 1)
        return error <= (limits.small if narrow or value == 0 else limits.small / 1000)
    share = _failing_share(message)
    if share > 0.5:
        wrong = message.max_rel == 1 or (message.largest is not None and error >= AS_LARGE * message.largest > 0)
        return not wrong and error <= (limits.small if share < 0.9 else limits.small / 100)
    worst_is_zero = message.max_rel == 1 and message.value is not None
    return (narrow or not worst_is_zero) and _like_the_rest(error, value, message, limits)


def _like_the_rest(error: float, value: float, message: Message, limits: RoundingLimits) -> bool:
    """Rounding touches every element, so where most pass, the worst cannot be far beyond the tolerance."""
    atol, rtol, scale = message.atol or 0, message.rtol or 0, max(1, message.largest or 0)
    if error <= limits.small * scale or error <= min(_LOW.share * scale, 100 * (atol + rtol * scale)):
        return True
    if _failing_share(message) > 0.05 or error > NARROW * atol:
        return False
    return error <= 0.25 or error < AS_LARGE * value or (message.value is None and error <= min(3 * atol, 1))


def _propose(error: float, message: Message, limits: RoundingLimits) -> Ruling:
    atol, rtol, relative = message.atol, message.rtol, message.max_rel
    why = "The error may be rounding."
    if rtol is None and (atol is not None or (message.cut and message.inexact)):
        atol, rtol, why = atol or 0, 0, f"{why} The message ends before its rtol: add the test's own to the candidate."
    if atol is None or rtol is None or not math.isfinite(atol + rtol):
        return Ruling(Reason.FROM_A_LOG, "The error may be rounding, but the log doesn't give the tolerance.")
    # Half, because some messages round the tolerance that they print.
    if error < atol / 2 or error > 1e300:
        return Ruling(Reason.FROM_A_LOG, "The figures in the log don't explain the failure.")
    relative = relative if rtol and relative and rtol < relative <= limits.share else math.inf
    need = RequiredTolerance(MARGIN * max(error, atol), MARGIN * relative)
    return Ruling(Reason.FROM_A_LOG, why, size([need], Tolerance(atol, rtol)))
