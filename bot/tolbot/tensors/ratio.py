"""The ratio rule: a result's error may be at most a multiple of a reference's error, both measured against float64."""

import math
from dataclasses import dataclass, replace

import torch

from tolbot.tensors.chunks import iter_chunks

# The greatest error is noisier than the RMS error, so it is allowed this many times the multiplier.
MAX_ERROR_FACTOR = 2.0
# A reference's error counts as at least this fraction of an ulp, just under what correct rounding gives.
_MIN_ULPS = 0.25


@dataclass(frozen=True)
class Ratio:
    """The errors of a result and of its reference against float64."""

    rmse: float
    max_abs: float
    ref_rmse: float
    ref_max_abs: float
    # The smallest multiplier that passes.
    needed: float
    cosine: float | None = None
    # Elements that are NaN, or infinite where they should not be, or finite where they should not be.
    nonfinite: int = 0

    def element_limit(self, multiplier: float) -> float:
        """Returns the error above which an element counts as mismatched.

        That is the limit on the greatest error if the result exceeds it, and otherwise the limit on the RMS error.
        """
        max_abs_limit = multiplier * MAX_ERROR_FACTOR * self.ref_max_abs
        return max_abs_limit if self.max_abs > max_abs_limit else multiplier * self.ref_rmse

    def against(self, ref_rmse: float, ref_max_abs: float) -> "Ratio":
        """Returns the ratio of the same result to a reference that has these errors."""
        needed = max(quotient(self.rmse, ref_rmse), quotient(self.max_abs, ref_max_abs) / MAX_ERROR_FACTOR)
        return replace(self, ref_rmse=ref_rmse, ref_max_abs=ref_max_abs, needed=math.inf if self.nonfinite else needed)


def quotient(error: float, allowed: float) -> float:
    """Returns `error / allowed`: zero if there is no error, and infinity if it is NaN or none is allowed."""
    if error <= 0:
        return 0.0
    return error / allowed if allowed > 0 and not math.isnan(error) else math.inf


def measure_ratio(actual: torch.Tensor, reference: torch.Tensor, golden: torch.Tensor) -> Ratio:
    """Measures the errors of `actual` and `reference` against `golden`. All three have the same shape.

    It computes on the CPU, since an NPU's "double" is float32.
    """
    names = ("error", "reference", "ulp", "actual", "golden")
    norms, peaks = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    nonfinite, limits = 0, torch.finfo(reference.dtype if is_inexact(reference) else torch.float64)
    for _, parts in iter_chunks(actual, reference, golden):
        result, expected, exact = (_cpu_float64(part) for part in parts)
        if not (result.sum() + expected.sum() + exact.sum()).isfinite():
            finite = result.isfinite() & exact.isfinite()
            nonfinite += int((~finite & (result != _cpu_float64(exact.to(actual.dtype)))).count_nonzero())
            result, exact = result.where(finite, 0), exact.where(finite, 0)
            expected = expected.where(finite & expected.isfinite(), exact)
        ulp = exact.abs().clamp_(min=limits.tiny).log2_().floor_().exp2_() * limits.eps
        for name, values in zip(names, (result - exact, expected - exact, ulp, result, exact), strict=True):
            sizes = values.abs()
            if peak := float(sizes.amax()):
                norms[name] = math.hypot(norms[name], float((sizes / peak).norm()) * peak)
                peaks[name] = max(peaks[name], peak)
    root = math.sqrt(max(actual.numel(), 1))
    # A few elements can be exact by luck.
    ulps = max(_MIN_ULPS, 1 / root)
    ratio = Ratio(norms["error"] / root, peaks["error"], 0.0, 0.0, 0.0, _cosine(norms), nonfinite)
    return ratio.against(
        max(norms["reference"], ulps * norms["ulp"]) / root, max(peaks["reference"], ulps * peaks["ulp"])
    )


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _cpu_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _cosine(norms: dict[str, float]) -> float | None:
    """Returns the cosine similarity to the golden value, by the law of cosines, which stays accurate near 1."""
    actual, golden, error = norms["actual"], norms["golden"], norms["error"]
    if not 0 < actual * golden < math.inf:
        return None
    return min(max(1 - (error - (actual - golden)) / actual * (error + (actual - golden)) / golden / 2, -1.0), 1.0)
