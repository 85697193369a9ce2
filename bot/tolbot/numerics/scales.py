"""The units in which tests write bounds. A lower bound is stored as an error, so that larger is always looser."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tolbot.model.entries import Tolerance
from tolbot.model.stats import Stats


@dataclass(frozen=True, eq=False)
class Scale:
    """The unit of a bound's error metric, with its conversions."""

    name: str
    # Converts an error to a share of the reference's magnitude. None if the scale doesn't tell.
    relative: Callable[[float], float] | None = None
    # For a lower bound: these convert from the test's unit to an error, and back without tightening it.
    to_error: Callable[[float], float] | None = None
    to_lower_bound: Callable[[float], float] | None = None
    unit: str = ""

    def format(self, error: float) -> str:
        """Formats an error as the number that the test's source would have."""
        return f"{self.to_lower_bound(error):.15g}" if self.to_lower_bound else f"{error:g}"


def _complement(value: float) -> float:
    return 0.0 if value > 1 else round(1 - value, 15)


def _sine(error: float) -> float:
    """Returns the sine of the angle whose cosine is `1 - error`."""
    return math.sqrt(error * (2 - error)) if error < 1 else 1.0


def _amplitude(decibels: float) -> float:
    return math.inf if decibels < -6000 else 10 ** (-decibels / 20)


def _decibels(error: float) -> float:
    return math.floor(round(-200 * math.log10(error), 6)) / 10 if error else math.inf


def _reciprocal(value: float) -> float:
    return math.inf if value <= 0 else 1 / value


RELATIVE = Scale("relative", relative=float)
PERCENT = Scale("percent", relative=lambda error: error / 100)
# An upper bound on `1 - cosine`.
ANGLE = Scale("angle", relative=_sine)
# SQNR, or PSNR. For PSNR, the true relative error is at least the converted one.
DECIBELS = Scale("decibels", float, _amplitude, _decibels, " dB")
COSINE = Scale("cosine", _sine, _complement, _complement)
# Lower bounds on how many elements or trials are close.
SHARE = Scale("share", None, _complement, _complement)
COUNT = Scale("count", None, _reciprocal, lambda error: round(_reciprocal(error), 9))
# An upper bound on how many are not.
MISSES = Scale("misses")
# An upper bound on what is left of the error after an `rtol` term, in the operands' own unit.
BEYOND_RTOL = Scale("beyond-rtol")
_BY_NAME = {s.name: s for s in (RELATIVE, PERCENT, ANGLE, DECIBELS, COSINE, SHARE, COUNT, MISSES, BEYOND_RTOL)}


def scale_of(stats: Stats | None) -> Scale | None:
    return _BY_NAME.get(stats.scale or "") if stats else None


def lower_bound_of(tolerance: Tolerance, stats: Stats | None) -> str | None:
    """Formats the tolerance in the test's own unit if the check is a lower bound. Otherwise returns None."""
    scale = scale_of(stats)
    if scale is None or scale.to_lower_bound is None or tolerance.multiplier is not None:
        return None
    return scale.format(tolerance.atol) + scale.unit


def describe_tolerance(tolerance: Tolerance, stats: Stats | None) -> str:
    """Formats a tolerance for a message, as a lower bound if the test wrote one."""
    lower_bound = lower_bound_of(tolerance, stats)
    return f"a lower bound of {lower_bound}" if lower_bound else str(tolerance)


def describe_measurement(tolerance: Tolerance, stats: Stats | None) -> str:
    """Returns a sentence to append on what a test with a lower bound measured. It is empty for any other check."""
    lower_bound = lower_bound_of(tolerance, stats)
    if not lower_bound or not stats or stats.nonfinite:
        return ""
    value = lower_bound_of(Tolerance(float(f"{stats.max_abs:.3g}")), stats)
    return f" The test measures {value}, against a lower bound of {lower_bound}."
