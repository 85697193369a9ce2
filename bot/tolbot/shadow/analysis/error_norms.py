"""The size of an error, in RMS and at its worst element."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch


class ErrorNorm(NamedTuple):
    rms: float = 0.0
    worst: float = 0.0

    def scaled(self, factor: float, worst_factor: float | None = None) -> "ErrorNorm":
        return ErrorNorm(self.rms * factor, self.worst * (worst_factor or factor))

    def plus(self, other: "ErrorNorm") -> "ErrorNorm":
        """For independent errors."""
        return ErrorNorm(math.hypot(self.rms, other.rms), math.hypot(self.worst, other.worst))

    def at_least(self, other: "ErrorNorm") -> "ErrorNorm":
        return ErrorNorm(max(self.rms, other.rms), max(self.worst, other.worst))

    def within(self, limit: "ErrorNorm") -> bool:
        return self.rms <= limit.rms and self.worst <= limit.worst

    def times(self, other: "ErrorNorm") -> float:
        """How many times `other` this is, by the measure in which it is more."""
        return max(a / b if b else math.inf if a else 0.0 for a, b in zip(self, other, strict=True))


def norm_of(error: torch.Tensor) -> ErrorNorm:
    """A NaN counts as infinitely large."""
    if not error.numel():
        return ErrorNorm()
    magnitudes = error.abs()
    worst = float(magnitudes.amax())
    if not 0 < worst < math.inf:
        return ErrorNorm() if worst == 0 else ErrorNorm(math.inf, math.inf)
    return ErrorNorm(float(magnitudes.div_(worst).norm()) * worst / math.sqrt(error.numel()), worst)


def typical(errors: Iterable[torch.Tensor]) -> ErrorNorm:
    """Of several draws of one error. A draw that left an operator's domain says nothing about the size."""
    sizes = [norm_of(error.nan_to_num(0.0, 0.0, 0.0)) for error in errors]
    if not sizes:
        return ErrorNorm()
    return ErrorNorm(*(math.hypot(*column) / math.sqrt(len(sizes)) for column in zip(*sizes, strict=True)))


def between(draws: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Each draw of the first side less the same draw of the second."""
    return [first - second for first, second in zip(*draws, strict=True)]


def spread(errors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The RMS of several draws, at each element."""
    sizes = [error.abs().nan_to_num_(0.0, 0.0, 0.0) for error in errors]
    return reduce(torch.hypot, sizes) / math.sqrt(len(sizes))


def scale_bias(error: torch.Tensor, truth: torch.Tensor) -> float:
    """The factor, less one, that fits the error best. A wrong factor is small at each element, but adds up."""
    truth = truth.nan_to_num(0.0, 0.0, 0.0)
    scale = norm_of(truth).rms
    return float((error.nan_to_num(0.0, 0.0, 0.0) * (truth / scale).conj()).real.mean()) / scale if scale else 0.0


def difference(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Zero where both are the same infinity, or both NaN."""
    gap = one - other
    if gap.sum().isfinite():
        return gap
    return gap.masked_fill_((one == other) | (one.isnan() & other.isnan()), 0)
