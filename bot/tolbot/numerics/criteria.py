"""What a tolerance means under each kind of check. Larger is looser for all of them."""

import math
from typing import NamedTuple, Protocol

from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.scales import scale_of


class RequiredTolerance(NamedTuple):
    """The tolerance that one input requires: the value of either component alone, with the other left as it is."""

    # The required `atol`, or `multiplier` under the ratio rule.
    primary: float
    # The required `rtol`.
    relative: float = math.inf
    # The `atol` required together with each of `thresholds.MIXED_RTOLS`, where that was measured.
    mixed_atols: tuple[float, ...] = ()
    # The smallest peak magnitude of the second operand, over the calls that an all-zero output fails.
    min_peak: float = math.inf


class Cost(NamedTuple):
    """How much sensitivity a check has left under a tolerance."""

    # The smallest uniform relative error of the output that fails the check. Infinite against an all-zero reference.
    smallest_error_caught: float
    # Whether an all-zero first operand would pass although the second isn't zero.
    zeros_pass: bool


class Criterion(Protocol):
    """How one kind of check compares an error with a tolerance."""

    # The tolerance component that `RequiredTolerance.primary` is for, and the key of `error` in an entry's evidence.
    component: str
    evidence_key: str

    def error(self, stats: Stats) -> float | None:
        """Returns the statistic that the primary component must exceed, or None if it was not measured."""

    def required(self, stats: Stats, current: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        """Returns the tolerance required to pass `margin` times the error, starting from `current`."""

    def passes(self, stats: Stats, tolerance: Tolerance) -> bool | None:
        """Returns whether the check passes under this tolerance, or None if the statistics cannot tell."""

    def allowed(self, stats: Stats, tolerance: Tolerance, magnitude: float) -> float:
        """Returns the error that the tolerance allows at a value of this magnitude."""

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost: ...


class Elementwise:
    """The criterion `|actual - expected| <= atol + rtol * |expected|`, at each element."""

    component, evidence_key = "atol", "max_abs"

    def error(self, stats: Stats) -> float | None:
        return stats.max_abs

    def required(self, stats: Stats, current: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        # The margin applies to the whole error. Applied to what `rtol` leaves of it, it could be next to nothing.
        return RequiredTolerance(margin * stats.needed_atol(current.rtol / margin)[1], margin * float(stats.max_rel))

    def passes(self, stats: Stats, tolerance: Tolerance) -> bool | None:
        if stats.nonfinite:
            return False
        low, high = stats.needed_atol(tolerance.rtol)
        if high <= tolerance.atol:
            return True
        return False if low > tolerance.atol else None

    def allowed(self, stats: Stats, tolerance: Tolerance, magnitude: float) -> float:
        return tolerance.atol + tolerance.rtol * magnitude

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost:
        largest = stats.expected_max
        caught = tolerance.rtol + tolerance.atol / largest if largest and stats.expected_rms else math.inf
        zeros_pass = largest > 0 and largest * (1 - tolerance.rtol) <= tolerance.atol
        return Cost(caught, zeros_pass or 0 < (stats.zeros_error or 0.0) < tolerance.atol)


class Bound(Elementwise):
    """A limit that a test puts on an error metric which it computes itself. The limit is stored as `atol`."""

    def required(self, stats: Stats, current: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        return RequiredTolerance(margin * stats.max_abs)

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost:
        """Returns the cost, converting a metric that is not in the operands' unit through its scale."""
        share = share_allowed(stats, tolerance)
        return super().cost(stats, tolerance) if share is None else Cost(share, share >= 1)


class RatioRule:
    """The criterion that the error is at most `multiplier` times a reference's error."""

    component, evidence_key = "multiplier", "ratio"

    def error(self, stats: Stats) -> float | None:
        return None if stats.needed_multiplier is None else float(stats.needed_multiplier)

    def required(self, stats: Stats, current: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        error = self.error(stats)
        return None if error is None else RequiredTolerance(margin * error)

    def passes(self, stats: Stats, tolerance: Tolerance) -> bool | None:
        if stats.nonfinite:
            return False
        error = self.error(stats)
        return None if error is None else error <= (tolerance.multiplier or 0)

    def allowed(self, stats: Stats, tolerance: Tolerance, magnitude: float) -> float:
        return (tolerance.multiplier or 0) * (stats.ref_rmse or 0)

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost:
        rms, allowed = stats.expected_rms, self.allowed(stats, tolerance, 0)
        return Cost(allowed / rms if rms and stats.expected_max else math.inf, 0 < rms <= allowed)


ELEMENTWISE, BOUND, RATIO_RULE = Elementwise(), Bound(), RatioRule()


def share_allowed(stats: Stats, tolerance: Tolerance) -> float | None:
    """Returns the error that a bound allows as a share of the reference's magnitude, if its scale tells."""
    scale = scale_of(stats)
    if scale is None or scale.relative is None:
        return None
    return scale.relative(criterion_of(tolerance).allowed(stats, tolerance, 0))


def cost_of(stats: Stats, tolerance: Tolerance) -> Cost:
    """Returns a tolerance's cost, for callers that have statistics but no check."""
    return (BOUND if stats.scale else criterion_of(tolerance)).cost(stats, tolerance)


def criterion_of(subject: Check | Tolerance) -> Criterion:
    tolerance = subject.tolerance if isinstance(subject, Check) else subject
    if tolerance.multiplier is not None:
        return RATIO_RULE
    return BOUND if isinstance(subject, Check) and subject.bound else ELEMENTWISE


def passes(check: Check, tolerance: Tolerance) -> bool | None:
    """Returns whether a check passes under a tolerance, or None if only a rerun can tell.

    The real comparator's outcome takes precedence, for the tolerance that it ran with and for those that this implies.
    """
    if check.passed and not check.tolerance.looser_than(tolerance):
        return True
    if not check.passed and not tolerance.looser_than(check.tolerance):
        return False
    return criterion_of(tolerance).passes(check.stats, tolerance) if check.stats else check.passed
