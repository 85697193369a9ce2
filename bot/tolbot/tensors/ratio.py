"""The ratio rule: a result may err some times as much as a reference does, both against float64."""

import math
from dataclasses import dataclass, replace

import torch

from tolbot.tensors.chunks import pieces

# The greatest error varies more by luck than the RMS does, so it is allowed this many times the multiplier.
WORST_ALLOWANCE = 2.0
# No reference counts as better than this share of an ulp, which is just under what correct rounding gives.
_LEAST_ULPS = 0.25


@dataclass(frozen=True)
class Ratio:
    rmse: float
    max_abs: float
    ref_rmse: float
    ref_max_abs: float
    # The least multiplier that passes.
    needed: float
    cosine: float | None = None
    # Elements that are NaN, or infinite where they should not be, or finite where they should not be.
    nonfinite: int = 0

    def element_limit(self, multiplier: float) -> float:
        """The error above which an element counts as a mismatch: by the guard if that fails, else by the RMS."""
        guard = multiplier * WORST_ALLOWANCE * self.ref_max_abs
        return guard if self.max_abs > guard else multiplier * self.ref_rmse

    def against(self, ref_rmse: float, ref_max_abs: float) -> "Ratio":
        """The same result, held against a reference with these errors."""
        needed = max(quotient(self.rmse, ref_rmse), quotient(self.max_abs, ref_max_abs) / WORST_ALLOWANCE)
        return replace(self, ref_rmse=ref_rmse, ref_max_abs=ref_max_abs, needed=math.inf if self.nonfinite else needed)


def quotient(error: float, allowed: float) -> float:
    if error <= 0:
        return 0.0
    return error / allowed if allowed > 0 and not math.isnan(error) else math.inf


def measure_ratio(actual: torch.Tensor, reference: torch.Tensor, golden: torch.Tensor) -> Ratio:
    """For three tensors of one shape. It works on the CPU, since an NPU's "double" is float32."""
    names = ("error", "reference", "ulp", "actual", "golden")
    norms, peaks = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    nonfinite, limits = 0, torch.finfo(reference.dtype if is_inexact(reference) else torch.float64)
    for _, parts in pieces(actual, reference, golden):
        mine, theirs, truth = (_wide(part) for part in parts)
        if not (mine.sum() + theirs.sum() + truth.sum()).isfinite():
            finite = mine.isfinite() & truth.isfinite()
            nonfinite += int((~finite & (mine != _wide(truth.to(actual.dtype)))).count_nonzero())
            mine, truth = mine.where(finite, 0), truth.where(finite, 0)
            theirs = theirs.where(finite & theirs.isfinite(), truth)
        ulp = truth.abs().clamp_(min=limits.tiny).log2_().floor_().exp2_() * limits.eps
        for name, values in zip(names, (mine - truth, theirs - truth, ulp, mine, truth), strict=True):
            sizes = values.abs()
            if peak := float(sizes.amax()):
                norms[name] = math.hypot(norms[name], float((sizes / peak).norm()) * peak)
                peaks[name] = max(peaks[name], peak)
    root = math.sqrt(max(actual.numel(), 1))
    # A few elements can be exact by luck.
    ulps = max(_LEAST_ULPS, 1 / root)
    ratio = Ratio(norms["error"] / root, peaks["error"], 0.0, 0.0, 0.0, _cosine(norms), nonfinite)
    return ratio.against(
        max(norms["reference"], ulps * norms["ulp"]) / root, max(peaks["reference"], ulps * peaks["ulp"])
    )


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _cosine(norms: dict[str, float]) -> float | None:
    """By the law of cosines, which keeps its digits where the two nearly agree."""
    mine, truth, gap = norms["actual"], norms["golden"], norms["error"]
    if not 0 < mine * truth < math.inf:
        return None
    return min(max(1 - (gap - (mine - truth)) / mine * (gap + (mine - truth)) / truth / 2, -1.0), 1.0)
