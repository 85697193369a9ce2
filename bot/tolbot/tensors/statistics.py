"""Measures the difference of two tensors on their own device, with one transfer of a few numbers."""

import math
import sys
from collections.abc import Collection

import torch

from tolbot.model.device_specs import has_float64
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Point, Stats, json_float
from tolbot.tensors.chunks import iter_chunks, unravel
from tolbot.tensors.small_statistics import SMALL_NUMEL, in_range, measure_small

_NARROW = (torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex32)


def aligned(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Broadcasts both tensors to one shape, and moves them to the CPU if their devices differ."""
    if actual.device != expected.device:
        actual, expected = actual.cpu(), expected.cpu()
    if actual.shape != expected.shape:
        actual, expected = torch.broadcast_tensors(actual, expected)
    return actual, expected


def measure(actual: torch.Tensor, expected: torch.Tensor, rtols: Collection[float] = ()) -> Stats:
    """Returns the statistics that don't depend on the tolerance. `count_mismatches` adds those of a failure."""
    actual, expected = aligned(actual, expected)
    wanted = sorted(set(rtols) - {0.0})
    stats = measure_small(actual, expected, wanted)
    if has_float64(actual.device.type) or (actual.dtype in _NARROW and expected.dtype in _NARROW):
        stats = stats or _measure(actual, expected, wanted, careful=False)
    return stats or _measure(actual, expected, wanted, careful=True) or _empty(actual)


def mismatches(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, equal_nan: bool) -> torch.Tensor:
    """Returns the mask of mismatched elements, by the comparators' own rule and in the precision that they use."""
    usual = all(t.is_floating_point() and t.element_size() > 1 for t in (actual, expected))
    dtype = torch.promote_types(actual.dtype, expected.dtype) if usual else _working_dtype(actual, expected, True)
    return ~torch.isclose(actual.to(dtype), expected.to(dtype), tolerance.rtol, tolerance.atol, equal_nan)


def count_mismatches(
    stats: Stats, actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, equal_nan: bool
) -> None:
    """Adds the counts of mismatched elements, and of the non-finite ones among them, to `stats`."""
    for _, parts in iter_chunks(*aligned(actual, expected)):
        first, second = (part.cpu() for part in parts)
        mismatched = mismatches(first, second, tolerance, equal_nan)
        stats.mismatched += int(mismatched.count_nonzero())
        first, second = (part.to(_working_dtype(first, second, True)) for part in (first, second))
        if not (first.sum() + second.sum()).isfinite():
            stats.nonfinite += int((mismatched & ~(first.isfinite() & second.isfinite())).count_nonzero())
            if (mismatched & (first.isnan() | second.isnan())).any():
                stats.nonfinite_kind = "nan"
    if stats.nonfinite and not stats.nonfinite_kind:
        stats.nonfinite_kind = "inf"


def _measure(actual: torch.Tensor, expected: torch.Tensor, rtols: list[float], careful: bool) -> Stats | None:
    """Measures the difference chunk by chunk. Returns None for empty tensors, or if the quick pass gives up.

    The quick pass gives up on NaN, infinity, overflow and underflow. The `careful` one copies chunks to the CPU.
    """
    total = actual.numel()
    # Large operands of 32 bits or fewer are subtracted in float32, which is exact where they are close.
    dtype = _working_dtype(actual, expected, careful or (actual.is_cpu and total <= SMALL_NUMEL))
    rows, offsets, best = [], [], [-1.0, -1.0]
    for offset, parts in iter_chunks(actual, expected):
        first, second = ((part.cpu() if careful else part).to(dtype) for part in parts)
        if careful:
            finite = first.isfinite() & second.isfinite()
            first, second = first.where(finite, 0), second.where(finite, 0)
        rows.append(_summarise(first, second, rtols, best, careful))
        offsets.append(offset)
    if not rows:
        return None
    table = torch.stack(rows).tolist() if len(rows) > 1 else [rows[0].tolist()]
    rmse, expected_rms = (math.hypot(*(row[column] for row in table)) / math.sqrt(total) for column in (0, 1))
    expected_max, max_abs, max_rel = (max(row[column] for row in table) for column in (2, 3, 7))
    if not careful and not in_range(rmse + expected_rms, max_abs, expected_max):
        return None

    def point(column: int) -> Point | None:
        row, offset = max(zip(table, offsets, strict=True), key=lambda pair: pair[0][column])
        index, first, second = row[column + 1 : column + 4]
        return Point(unravel(offset + int(index), actual.shape), _cap(first), _cap(second)) if row[column] else None

    return Stats(
        shape=tuple(actual.shape),
        total=total,
        mismatched=0,
        max_abs=_cap(max_abs),
        max_rel=json_float(max_rel),
        rmse=_cap(rmse),
        expected_rms=_cap(expected_rms),
        expected_max=_cap(expected_max),
        abs_at=point(3),
        rel_at=point(7),
        needs=[(rtol, _cap(max(0.0, *(row[11 + i] for row in table)))) for i, rtol in enumerate(rtols)],
    )


def _summarise(
    actual: torch.Tensor, expected: torch.Tensor, rtols: list[float], best: list[float], careful: bool
) -> torch.Tensor:
    """Returns one chunk's statistics as a vector.

    In order: the norms of the difference and of `expected`; the largest `|expected|`; (peak, index, actual, expected)
    for the absolute and then the relative difference; and the required atol for each rtol.
    """
    difference, magnitude = (actual - expected).abs(), expected.abs()
    if actual.is_complex():
        actual, expected = actual.abs(), magnitude
    row = [_norm(difference, careful), _norm(magnitude, careful), magnitude.amax()]
    relative = (difference / magnitude).nan_to_num_(nan=0.0, posinf=math.inf)
    for slot, values in enumerate((difference, relative)):
        peak = values.amax()
        # `argmax` is the slow part on a CPU, where reading the peak first needs no synchronisation.
        if values.is_cpu and float(peak) <= max(best[slot], 0.0):
            row += [peak] * 4
            continue
        best[slot] = float(peak) if values.is_cpu else 0.0
        index = values.argmax()
        row += [peak, index.to(peak.dtype), actual.take(index), expected.take(index)]
    row += [torch.add(difference, magnitude, alpha=-rtol, out=relative).amax() for rtol in rtols]
    return torch.stack(row)


def _norm(values: torch.Tensor, careful: bool) -> torch.Tensor:
    if careful and (scale := float(values.amax())):
        return _norm(values / scale, False) * scale
    # A dot product may run in TF32 or HF32 on an accelerator.
    return (values.dot(values) if values.is_cpu else values.square().sum()).sqrt()


def _working_dtype(actual: torch.Tensor, expected: torch.Tensor, wide: bool) -> torch.dtype:
    if wide or not (actual.dtype in _NARROW and expected.dtype in _NARROW):
        return torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    return torch.complex64 if actual.is_complex() or expected.is_complex() else torch.float32


def _cap(value: float) -> float:
    """Limits a value to the finite range, since differences of finite values can still overflow."""
    return value if math.isfinite(value) else math.copysign(sys.float_info.max, 1.0 if math.isnan(value) else value)


def _empty(tensor: torch.Tensor) -> Stats:
    shape = tuple(tensor.shape)
    return Stats(shape=shape, total=0, mismatched=0, max_abs=0, max_rel=0, rmse=0, expected_rms=0, expected_max=0)
