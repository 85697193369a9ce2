"""Measures small tensors on the CPU. Most checks are small, and there numpy's calls cost far less than torch's."""

import math
import sys
import threading
from typing import Any

import torch

from tolbot.model.stats import Point, Stats, json_float
from tolbot.tensors.chunks import unravel

SMALL_NUMEL = 1 << 16
# The shadow replaces `Tensor.numpy` to see what a test hands to numpy.
_TO_NUMPY = torch._C.TensorBase.numpy
_IN_NUMPY = (torch.float32, torch.float64)
_thread = threading.local()


def measure_small(actual: torch.Tensor, expected: torch.Tensor, rtols: list[float]) -> Stats | None:
    """Returns the statistics of the difference, computed with numpy.

    Returns None if numpy isn't loaded, or the operands are large, empty, complex, non-finite or not on the CPU.
    """
    numpy, shape, total = sys.modules.get("numpy"), tuple(actual.shape), actual.numel()
    if not (numpy and actual.is_cpu and 0 < total <= SMALL_NUMEL) or actual.is_complex() or expected.is_complex():
        return None
    # Fresh arrays of this size would cost more in page faults than the arithmetic does.
    if not hasattr(_thread, "scratch"):
        _thread.scratch = numpy.empty(3 * SMALL_NUMEL)
    difference, magnitude, work = _thread.scratch[: 3 * total].reshape(3, total)
    first, second = _flat(actual), _flat(expected)
    with numpy.errstate(all="ignore"):
        difference[:], magnitude[:] = first, second
        difference -= magnitude
        numpy.abs(difference, out=difference)
        numpy.abs(magnitude, out=magnitude)
        rmse, expected_rms = (math.sqrt(numpy.einsum("i,i", v, v) / total) for v in (difference, magnitude))
        at, expected_max = int(difference.argmax()), float(magnitude.max())
        if not in_range(rmse + expected_rms, difference[at], expected_max):
            return None
        required_atols = [
            (r, max(0.0, float(numpy.subtract(difference, numpy.multiply(magnitude, r, work), work).max())))
            for r in rtols
        ]
        relative_at = int(numpy.divide(difference, magnitude, work).argmax())
        if math.isnan(work[relative_at]):  # Zero over zero.
            relative_at = int(numpy.fmax(work, 0.0, work).argmax())
    points = [
        Point(unravel(i, shape), float(first[i]), float(second[i])) if difference[i] else None
        for i in (at, relative_at)
    ]
    return Stats(
        shape=shape,
        total=total,
        mismatched=0,
        max_abs=float(difference[at]),
        max_rel=json_float(float(work[relative_at])),
        rmse=rmse,
        expected_rms=expected_rms,
        expected_max=expected_max,
        abs_at=points[0],
        rel_at=points[1],
        needs=required_atols,
    )


def in_range(norms: float, *peaks: float) -> bool:
    """Returns whether the norms are finite and the peaks not tiny, so that no square overflowed or underflowed."""
    return math.isfinite(norms) and all(peak == 0 or peak > 1e-15 for peak in peaks)


def _flat(tensor: torch.Tensor) -> Any:
    """Returns a copy of the tensor as a flat numpy array."""
    # Handing the tensor itself to numpy would stop the test from resizing its storage.
    return _TO_NUMPY(tensor.to(tensor.dtype if tensor.dtype in _IN_NUMPY else torch.float64, copy=True)).ravel()
