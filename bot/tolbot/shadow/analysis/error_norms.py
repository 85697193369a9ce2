"""The size of an error, in RMS and at its worst element."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch


class Size(NamedTuple):
    rms: float = 0.0
    worst: float = 0.0

    def scaled(self, factor: float, worst_factor: float | None = None) -> "Size":
        return Size(self.rms * factor, self.worst * (worst_factor or factor))

    def plus(self, other: "Size") -> "Size":
        """For independent errors."""
        return Size(math.hypot(self.rms, other.rms), math.hypot(self.worst, other.worst))

    def at_least(self, other: "Size") -> "Size":
        return Size(max(self.rms, other.rms), max(self.worst, other.worst))

    def within(self, limit: "Size") -> bool:
        return self.rms <= limit.rms and self.worst <= limit.worst

    def times(self, other: "Size") -> float:
        """How many times `other` this is, by the measure in which it is more."""
        return max(a / b if b else math.inf if a else 0.0 for a, b in zip(self, other, strict=True))


def size_of(error: torch.Tensor) -> Size:
    """A NaN counts as infinitely large."""
    if not error.numel():
        return Size()
    magnitudes = error.abs()
    worst = float(magnitudes.amax())
    if not 0 < worst < math.inf:
        return Size() if worst == 0 else Size(math.inf, math.inf)
    return Size(float(magnitudes.div_(worst).norm()) * worst / math.sqrt(error.numel()), worst)


def typical(errors: Iterable[torch.Tensor]) -> Size:
    """Of several draws of one error. A draw that left an operator's domain says nothing about the size."""
    sizes = [size_of(error.nan_to_num(0.0, 0.0, 0.0)) for error in errors]
    if not sizes:
        return Size()
    return Size(*(math.hypot(*column) / math.sqrt(len(sizes)) for column in zip(*sizes, strict=True)))


def between(draws: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Each draw of the first side less the same draw of the second."""
    return [first - second for first, second in zip(*draws, strict=True)]


def spread(errors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The RMS of several draws, at each element."""
    sizes = [error.abs().nan_to_num_(0.0, 0.0, 0.0) for error in errors]
    return reduce(torch.hypot, sizes) / math.sqrt(len(sizes))


def lean(error: torch.Tensor, truth: torch.Tensor) -> float:
    """The factor, less one, that fits the error best. A wrong factor is small at each element, but adds up."""
    truth = truth.nan_to_num(0.0, 0.0, 0.0)
    scale = size_of(truth).rms
    return float((error.nan_to_num(0.0, 0.0, 0.0) * (truth / scale).conj()).real.mean()) / scale if scale else 0.0


def difference(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Zero where both are the same infinity, or both NaN."""
    gap = one - other
    if gap.sum().isfinite():
        return gap
    return gap.masked_fill_((one == other) | (one.isnan() & other.isnan()), 0)
