"""The size of an error, as its RMS and its greatest absolute value."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch


class ErrorNorm(NamedTuple):
    """An error's RMS, and its magnitude at the worst element."""

    rms: float = 0.0
    worst: float = 0.0

    def scaled(self, factor: float, worst_factor: float | None = None) -> "ErrorNorm":
        return ErrorNorm(self.rms * factor, self.worst * (worst_factor or factor))

    def plus(self, other: "ErrorNorm") -> "ErrorNorm":
        """Combines two independent errors, in quadrature."""
        return ErrorNorm(math.hypot(self.rms, other.rms), math.hypot(self.worst, other.worst))

    def at_least(self, other: "ErrorNorm") -> "ErrorNorm":
        return ErrorNorm(max(self.rms, other.rms), max(self.worst, other.worst))

    def within(self, limit: "ErrorNorm") -> bool:
        return self.rms <= limit.rms and self.worst <= limit.worst

    def ratio_to(self, other: "ErrorNorm") -> float:
        """Returns the ratio of this to `other`, in RMS or at the worst element, whichever is greater."""
        return max(a / b if b else math.inf if a else 0.0 for a, b in zip(self, other, strict=True))


def norm_of(error: torch.Tensor) -> ErrorNorm:
    """Returns the norm of an error tensor. A NaN counts as infinitely large."""
    if not error.numel():
        return ErrorNorm()
    magnitudes = error.abs()
    worst = float(magnitudes.amax())
    if not 0 < worst < math.inf:
        return ErrorNorm() if worst == 0 else ErrorNorm(math.inf, math.inf)
    return ErrorNorm(float(magnitudes.div_(worst).norm()) * worst / math.sqrt(error.numel()), worst)


def typical_norm(errors: Iterable[torch.Tensor]) -> ErrorNorm:
    """Returns the RMS of the norms of several draws of one error.

    Non-finite elements count as zero: a draw that left an operator's domain says nothing about the size.
    """
    sizes = [norm_of(error.nan_to_num(0.0, 0.0, 0.0)) for error in errors]
    if not sizes:
        return ErrorNorm()
    return ErrorNorm(*(math.hypot(*column) / math.sqrt(len(sizes)) for column in zip(*sizes, strict=True)))


def side_differences(draws: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Returns each draw of the first side minus the same draw of the second."""
    return [first - second for first, second in zip(*draws, strict=True)]


def elementwise_rms(errors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns the RMS over several draws, at each element."""
    sizes = [error.abs().nan_to_num_(0.0, 0.0, 0.0) for error in errors]
    return reduce(torch.hypot, sizes) / math.sqrt(len(sizes))


def scale_bias(error: torch.Tensor, truth: torch.Tensor) -> float:
    """Returns the `k` for which `k * truth` fits the error best. A wrong scale is small per element, but adds up."""
    truth = truth.nan_to_num(0.0, 0.0, 0.0)
    scale = norm_of(truth).rms
    return float((error.nan_to_num(0.0, 0.0, 0.0) * (truth / scale).conj()).real.mean()) / scale if scale else 0.0


def difference(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Subtracts two tensors, giving zero where both are the same infinity or both are NaN."""
    gap = first - second
    if gap.sum().isfinite():
        return gap
    return gap.masked_fill_((first == second) | (first.isnan() & second.isnan()), 0)
