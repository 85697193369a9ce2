"""What a tolerance means under each kind of check. Larger is looser for all of them."""

import math
from typing import NamedTuple, Protocol

from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.scales import scale_of


class RequiredTolerance(NamedTuple):
    """What one input asks of a tolerance: either component alone, with the other as it is."""

    plain: float
    relative: float = math.inf
    # The `atol` that it asks for beside each of `sizing.MIXED_RTOLS`, where that was measured.
    mixed: tuple[float, ...] = ()
    # The smallest peak magnitude of the second operand, over the calls that an all-zero output fails.
    min_peak: float = math.inf


class Cost(NamedTuple):
    # The least uniform relative error of the output that fails the check. Infinite against zeros.
    smallest_error_caught: float
    # Whether an all-zero first operand would pass although the second isn't zero.
    zeros_pass: bool


class Criterion(Protocol):
    # The component of a tolerance that `Need.plain` is for, and the name of `error` in an entry's evidence.
    component: str
    figure: str

    def error(self, stats: Stats) -> float | None:
        """The one figure that the plain component must exceed. None where it was not measured."""

    def need(self, stats: Stats, like: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        """To pass `margin` times the error."""

    def passes(self, stats: Stats, tolerance: Tolerance) -> bool | None:
        """None where the figures cannot tell."""

    def allowed(self, stats: Stats, tolerance: Tolerance, size: float) -> float:
        """The error that the tolerance allows at a value of this size."""

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost: ...


class Elementwise:
    """`|actual - expected| <= atol + rtol * |expected|` at each element."""

    component, figure = "atol", "max_abs"

    def error(self, stats: Stats) -> float | None:
        return stats.max_abs

    def need(self, stats: Stats, like: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        # The margin is on the error itself. On what `rtol` leaves of it, it could be next to nothing.
        return RequiredTolerance(margin * stats.needed_atol(like.rtol / margin)[1], margin * float(stats.max_rel))

    def passes(self, stats: Stats, tolerance: Tolerance) -> bool | None:
        if stats.nonfinite:
            return False
        low, high = stats.needed_atol(tolerance.rtol)
        if high <= tolerance.atol:
            return True
        return False if low > tolerance.atol else None

    def allowed(self, stats: Stats, tolerance: Tolerance, size: float) -> float:
        return tolerance.atol + tolerance.rtol * size

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost:
        largest = stats.expected_max
        caught = tolerance.rtol + tolerance.atol / largest if largest and stats.expected_rms else math.inf
        zeros_pass = largest > 0 and largest * (1 - tolerance.rtol) <= tolerance.atol
        return Cost(caught, zeros_pass or 0 < (stats.zeros_error or 0.0) < tolerance.atol)


class Bound(Elementwise):
    """A limit that a test puts on an error which it works out itself. The limit is held as `atol`."""

    def need(self, stats: Stats, like: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        return RequiredTolerance(margin * stats.max_abs)

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost:
        """A figure that is not in the operands' unit is related to them by its scale."""
        share = share_allowed(stats, tolerance)
        return super().cost(stats, tolerance) if share is None else Cost(share, share >= 1)


class RatioRule:
    """The error may be `multiplier` times a reference's."""

    component, figure = "multiplier", "ratio"

    def error(self, stats: Stats) -> float | None:
        return None if stats.needed_multiplier is None else float(stats.needed_multiplier)

    def need(self, stats: Stats, like: Tolerance, margin: float = 1.0) -> RequiredTolerance | None:
        error = self.error(stats)
        return None if error is None else RequiredTolerance(margin * error)

    def passes(self, stats: Stats, tolerance: Tolerance) -> bool | None:
        if stats.nonfinite:
            return False
        error = self.error(stats)
        return None if error is None else error <= (tolerance.multiplier or 0)

    def allowed(self, stats: Stats, tolerance: Tolerance, size: float) -> float:
        return (tolerance.multiplier or 0) * (stats.ref_rmse or 0)

    def cost(self, stats: Stats, tolerance: Tolerance) -> Cost:
        rms, allowed = stats.expected_rms, self.allowed(stats, tolerance, 0)
        return Cost(allowed / rms if rms and stats.expected_max else math.inf, 0 < rms <= allowed)


ELEMENTWISE, BOUND, RATIO_RULE = Elementwise(), Bound(), RatioRule()


def share_allowed(stats: Stats, tolerance: Tolerance) -> float | None:
    """The error that a bound allows, as a share of the reference's size, where its scale tells."""
    scale = scale_of(stats)
    if scale is None or scale.relative is None:
        return None
    return scale.relative(criterion_of(tolerance).allowed(stats, tolerance, 0))


def cost_of(stats: Stats, tolerance: Tolerance) -> Cost:
    """For callers that hold figures and no check."""
    return (BOUND if stats.scale else criterion_of(tolerance)).cost(stats, tolerance)


def criterion_of(subject: Check | Tolerance) -> Criterion:
    tolerance = subject.tolerance if isinstance(subject, Check) else subject
    if tolerance.multiplier is not None:
        return RATIO_RULE
    return BOUND if isinstance(subject, Check) and subject.bound else ELEMENTWISE


def passes(check: Check, tolerance: Tolerance) -> bool | None:
    """The outcome under a tolerance, or None where only a rerun can tell.

    The real comparator's word counts for the tolerance it ran with, and for those it implies.
    """
    if check.passed and not check.tolerance.looser_than(tolerance):
        return True
    if not check.passed and not tolerance.looser_than(check.tolerance):
        return False
    return criterion_of(tolerance).passes(check.stats, tolerance) if check.stats else check.passed
