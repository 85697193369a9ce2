"""Turns the limit of a bound into the `atol` and `rtol` that allow the same at each element."""

import math
from collections.abc import Sequence

import torch

from tolbot.model.entries import Tolerance
from tolbot.numerics.thresholds import METRIC_MATCH_RTOL
from tolbot.shadow.analysis.bound_differences import Adjustment, Difference, values_in
from tolbot.shadow.analysis.error_norms import norm_of


def reproduces(metric: float, difference: Difference) -> bool:
    """Returns whether the metric is the difference's maximum, mean, sum, norm or mean square, after its adjustments."""
    operands = difference.values
    if is_greatest_difference(metric, operands, difference.adjustments):
        return True
    error = (operands[0] - operands[1]).abs().nan_to_num(0.0, 0.0, 0.0)
    divisors = [by.abs() for divides, by in _applicable(difference.adjustments, error) if divides]
    error = error / math.prod((by for by in divisors if by.ndim), start=torch.ones(()))
    squares, scale = error.square(), math.prod(float(by) for by in divisors if not by.ndim)
    statistics = (
        error.max(),
        error.mean(),
        error.sum(),
        squares.mean(),
        squares.sum(),
        squares.mean().sqrt(),
        error.norm(),
    )
    return any(math.isclose(float(statistic), metric * scale, rel_tol=METRIC_MATCH_RTOL) for statistic in statistics)


def is_greatest_difference(metric: float, operands: Sequence[torch.Tensor], adjustments: Sequence[Adjustment]) -> bool:
    """Returns whether the metric is the difference at its worst element, and not a mean, a norm or a square of it."""
    error = (operands[0] - operands[1]).abs()
    slack = METRIC_MATCH_RTOL * abs(metric)
    for divides, by in reversed(_applicable(adjustments, error)):
        slack += 0.0 if divides else METRIC_MATCH_RTOL * float(error.nan_to_num(0.0, 0.0, 0.0).max())
        error = error / by.abs() if divides else error - by
    return abs(float(error.nan_to_num(-math.inf).max()) - metric) <= slack


def elementwise_tolerance(
    limit: torch.Tensor, operands: Sequence[torch.Tensor], adjustments: Sequence[Adjustment], overshoot: float | None
) -> Tolerance:
    """Returns the `atol` and `rtol` that best match a bound's limit at each element.

    With `overshoot`, the limit is in another unit, and is scaled to lie that many times below the error's RMS.
    """
    error = (operands[0] - operands[1]).abs().nan_to_num(0.0, 0.0, 0.0)
    limit = limit if _broadcasts_to(limit, error) and not overshoot else torch.ones(())
    for divides, by in _applicable(adjustments, error):
        limit = limit * by.abs() if divides else limit if overshoot else limit + by
    if overshoot:
        limit = limit * norm_of((error / limit).nan_to_num(0.0, 0.0, 0.0)).rms / max(overshoot, 1.0)
    limits = limit.expand(error.shape).reshape(-1).nan_to_num(0.0, 0.0, 0.0)
    lines = [_fit_line(limits, operand.abs().expand(error.shape).reshape(-1)) for operand in operands]
    return min(lines, key=lambda line: line[0])[1]


def _fit_line(limits: torch.Tensor, sizes: torch.Tensor) -> tuple[float, Tolerance]:
    """Fits `atol + rtol * size` to the limits. Returns the RMS of the misfit, and that tolerance."""
    sizes = sizes.nan_to_num(0.0, 0.0, 0.0)
    low, high = sizes.argmin(), sizes.argmax()
    rtol = max(float(((limits[high] - limits[low]) / (sizes[high] - sizes[low])).nan_to_num(0.0, 0.0, 0.0)), 0.0)
    atol = float(limits[low] - rtol * sizes[low])
    atol = atol if atol > METRIC_MATCH_RTOL * float(limits[low]) else 0.0
    return norm_of(limits - atol - rtol * sizes).rms, Tolerance(atol, rtol)


def _applicable(adjustments: Sequence[Adjustment], error: torch.Tensor) -> list[tuple[bool, torch.Tensor]]:
    """Returns the adjustments whose values broadcast to the error's shape, as `(divides, values)`."""
    found = ((divides, values_in(by)) for divides, by in adjustments)
    return [(divides, by) for divides, by in found if _broadcasts_to(by, error)]


def _broadcasts_to(values: torch.Tensor, error: torch.Tensor) -> bool:
    sizes = zip(reversed(values.shape), reversed(error.shape), strict=False)
    return values.ndim <= error.ndim and all(size in (1, whole) for size, whole in sizes)
