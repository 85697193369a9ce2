"""The one formula for the size of a tolerance."""

import math
from collections.abc import Sequence

from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import RequiredTolerance, criterion_of
from tolbot.numerics.thresholds import (
    BY_CANCELLATION,
    ENOUGH_FOR_AN_RTOL,
    LARGEST_RTOL,
    LARGEST_SHARE,
    MARGIN,
    MIXED_RTOLS,
    STEADY,
    TIGHTER,
)


def size(
    needs: Sequence[RequiredTolerance], like: Tolerance, stats: Stats | None = None, *, stay_relative: bool = False
) -> Tolerance | None:
    """`like`, with one component, or else both, raised to meet every need. None where no number would do.

    `stats` are of one of the inputs, and show which component costs less. Without them, the one that grows least does.
    """
    criterion, fields = criterion_of(like), like.fields()
    plain, relative = max(need.plain for need in needs), [need.relative for need in needs]
    if not plain < 1e300:
        return None
    digits = 2 if stats and stats.scale else 1  # One digit could cost a floor in decibels another 6.
    by_plain = Tolerance(**fields | {criterion.component: max(round_up(plain, digits), fields[criterion.component])})
    if stats and not stay_relative and by_plain.atol > LARGEST_SHARE * stats.expected_rms:
        by_plain = _mixed(needs, like, stats) or by_plain
    if not max(relative) <= LARGEST_RTOL:
        return by_plain
    by_rtol = Tolerance(like.atol, max(round_up(max(relative)), like.rtol))
    if stay_relative:
        return by_rtol
    if stats is None:
        return min(by_plain, by_rtol, key=lambda new: new.growth_from(like))
    steady = max(relative) <= STEADY * min(relative) and stats.total >= ENOUGH_FOR_AN_RTOL
    allowed = [criterion.allowed(stats, new, stats.expected_rms) for new in (by_rtol, by_plain)]
    return by_rtol if steady and allowed[0] <= TIGHTER * allowed[1] else by_plain


def _mixed(needs: Sequence[RequiredTolerance], like: Tolerance, stats: Stats) -> Tolerance | None:
    """Both components raised, if the check then still catches something."""
    atols = (max(round_up(max(column)), like.atol) for column in zip(*(need.mixed for need in needs), strict=False))
    forms = [Tolerance(atol, rtol) for atol, rtol in zip(atols, MIXED_RTOLS, strict=False) if rtol > like.rtol]
    allowed = {form: form.atol + form.rtol * stats.expected_rms for form in forms}
    best = min(allowed, key=allowed.__getitem__, default=None)
    return best if best and allowed[best] <= LARGEST_SHARE * stats.expected_rms else None


def size_on_the_run(check: Check, like: Tolerance) -> Tolerance | None:
    """With no replay, one input's figures are all there is, and they can't show that an `rtol` is steady."""
    stats = check.stats
    need = criterion_of(check).need(stats, like, MARGIN) if stats and not stats.nonfinite and not check.exact else None
    if need is None:
        return None
    relative = is_purely_relative(check, like)
    return size([need if relative else RequiredTolerance(need.plain)], like, stay_relative=relative)


def is_purely_relative(check: Check, tolerance: Tolerance, *, varied: bool = False) -> bool:
    """Such a test is about its small values, which an `atol` would hide.

    numpy's `atol` is zero by default, so there it shows no such intent unless the error does follow the magnitude.
    Where inputs were `varied`, this one's figures don't settle that.
    """
    stats = check.stats
    if tolerance.atol or not tolerance.rtol or not stats:
        return False
    follows = not errs_by_cancellation(stats) and float(stats.max_rel) * MARGIN * STEADY <= LARGEST_RTOL
    return (follows and not varied) or check.comparator != "numpy.assert_allclose"


def errs_by_cancellation(stats: Stats) -> bool:
    return not float(stats.max_rel) * stats.expected_rms <= BY_CANCELLATION * stats.rmse


def scaled(tolerance: Tolerance, factor: float) -> Tolerance:
    return Tolerance(**{name: value * factor for name, value in tolerance.fields().items()})


def rounded(tolerance: Tolerance) -> Tolerance:
    return Tolerance(**{name: round_up(value) for name, value in tolerance.fields().items()})


def round_up(value: float, digits: int = 1) -> float:
    """By default to one significant digit, as people write tolerances."""
    if value <= 0:
        return 0.0
    mantissa, exponent = f"{value:.9e}".split("e")
    return float(f"{math.ceil(round(float(mantissa) * 10 ** (digits - 1), 9))}e{int(exponent) - digits + 1}")
