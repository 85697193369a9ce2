"""The one formula that sizes a tolerance from measured errors."""

import math
from collections.abc import Sequence

from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import RequiredTolerance, criterion_of
from tolbot.numerics.thresholds import (
    CANCELLATION_RATIO,
    MARGIN,
    MAX_RTOL,
    MAX_RTOL_SPREAD,
    MAX_RTOL_TO_ATOL_SHARE,
    MAX_TOLERANCE_SHARE,
    MIN_RTOL_ELEMENTS,
    MIXED_RTOLS,
)


def size_tolerance(
    requirements: Sequence[RequiredTolerance],
    current: Tolerance,
    stats: Stats | None = None,
    *,
    stay_relative: bool = False,
) -> Tolerance | None:
    """Returns `current` with one component, or else both, raised to meet every requirement. None if no number would do.

    `stats` come from one of the inputs, and show which component costs less sensitivity. Without them, the component
    that grows least is raised.
    """
    criterion, fields = criterion_of(current), current.fields()
    primary, relative = (
        max(required.primary for required in requirements),
        [required.relative for required in requirements],
    )
    if not primary < 1e300:
        return None
    digits = 2 if stats and stats.scale else 1  # One digit could cost a lower bound in decibels another 6 dB.
    by_primary = Tolerance(
        **fields | {criterion.component: max(round_up(primary, digits), fields[criterion.component])}
    )
    if stats and not stay_relative and by_primary.atol > MAX_TOLERANCE_SHARE * stats.expected_rms:
        by_primary = _with_both_raised(requirements, current, stats) or by_primary
    if not max(relative) <= MAX_RTOL:
        return by_primary
    by_rtol = Tolerance(current.atol, max(round_up(max(relative)), current.rtol))
    if stay_relative:
        return by_rtol
    if stats is None:
        return min(by_primary, by_rtol, key=lambda new: new.growth_from(current))
    steady = max(relative) <= MAX_RTOL_SPREAD * min(relative) and stats.total >= MIN_RTOL_ELEMENTS
    allowed = [criterion.allowed(stats, new, stats.expected_rms) for new in (by_rtol, by_primary)]
    return by_rtol if steady and allowed[0] <= MAX_RTOL_TO_ATOL_SHARE * allowed[1] else by_primary


def _with_both_raised(requirements: Sequence[RequiredTolerance], current: Tolerance, stats: Stats) -> Tolerance | None:
    """Returns a tolerance with both `atol` and `rtol` raised, if the check then still catches something."""
    atols = (
        max(round_up(max(column)), current.atol)
        for column in zip(*(required.mixed_atols for required in requirements), strict=False)
    )
    options = [Tolerance(atol, rtol) for atol, rtol in zip(atols, MIXED_RTOLS, strict=False) if rtol > current.rtol]
    allowed = {option: option.atol + option.rtol * stats.expected_rms for option in options}
    best = min(allowed, key=allowed.__getitem__, default=None)
    return best if best and allowed[best] <= MAX_TOLERANCE_SHARE * stats.expected_rms else None


def size_without_replays(check: Check, current: Tolerance) -> Tolerance | None:
    """Sizes a tolerance from the run's own statistics. One input cannot show that an `rtol` is steady."""
    stats = check.stats
    required = (
        criterion_of(check).required(stats, current, MARGIN)
        if stats and not stats.nonfinite and not check.exact
        else None
    )
    if required is None:
        return None
    relative = is_purely_relative(check, current)
    return size_tolerance(
        [required if relative else RequiredTolerance(required.primary)], current, stay_relative=relative
    )


def is_purely_relative(check: Check, tolerance: Tolerance, *, varied: bool = False) -> bool:
    """Returns whether the check is meant to have only an `rtol`: it is about small values, which an `atol` would hide.

    numpy's `atol` is zero by default, so there it shows no such intent unless the error does follow the magnitude. If
    the inputs were `varied`, one input's statistics don't settle that.
    """
    stats = check.stats
    if tolerance.atol or not tolerance.rtol or not stats:
        return False
    follows = not shows_cancellation(stats) and float(stats.max_rel) * MARGIN * MAX_RTOL_SPREAD <= MAX_RTOL
    return (follows and not varied) or check.comparator != "numpy.assert_allclose"


def shows_cancellation(stats: Stats) -> bool:
    """Returns whether the greatest relative error is so far above the typical one that terms must have cancelled."""
    return not float(stats.max_rel) * stats.expected_rms <= CANCELLATION_RATIO * stats.rmse


def scaled(tolerance: Tolerance, factor: float) -> Tolerance:
    return Tolerance(**{name: value * factor for name, value in tolerance.fields().items()})


def rounded(tolerance: Tolerance) -> Tolerance:
    return Tolerance(**{name: round_up(value) for name, value in tolerance.fields().items()})


def round_up(value: float, digits: int = 1) -> float:
    """Rounds up to `digits` significant digits. The default is one, as people write tolerances."""
    if value <= 0:
        return 0.0
    mantissa, exponent = f"{value:.9e}".split("e")
    return float(f"{math.ceil(round(float(mantissa) * 10 ** (digits - 1), 9))}e{int(exponent) - digits + 1}")
