"""Small summaries of a failure: how large the differences are, and where the mismatches lie."""

import math
from collections import Counter

import torch

from tolbot.model.entries import Tolerance
from tolbot.model.stats import Picture
from tolbot.tensors.chunks import iter_chunks
from tolbot.tensors.statistics import aligned, mismatches

_ROWS, _COLUMNS, _BINS = 16, 32, 96


def make_picture(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, equal_nan: bool) -> Picture:
    """Returns a histogram of the differences, a coarse grid of the mismatches, and their location in words."""
    actual, expected = aligned(actual, expected)
    shape = tuple(actual.shape) or (1,)
    width, height = shape[-1], math.prod(shape[:-1])
    rows, columns = min(height, _ROWS), min(width, _COLUMNS)
    grid = torch.zeros(rows * columns, dtype=torch.int64, device="cpu")
    histogram: Counter[int] = Counter()
    spans, count = [(size, -1) for size in shape], 0
    for offset, parts in iter_chunks(actual, expected):
        first, second = (part.cpu() for part in parts)
        histogram.update(_histogram(first, second))
        flat = mismatches(first, second, tolerance, equal_nan).nonzero()[:, 0] + offset
        if not len(flat):
            continue
        count += len(flat)
        cells = flat // width * rows // height * columns + flat % width * columns // width
        grid += cells.bincount(minlength=len(grid))
        for dim in reversed(range(len(shape))):
            along, flat = flat % shape[dim], flat // shape[dim]
            spans[dim] = min(spans[dim][0], int(along.min())), max(spans[dim][1], int(along.max()))
    return Picture(sorted(histogram.items())[-_BINS:], grid.view(rows, columns).tolist(), _where(shape, spans, count))


def _histogram(actual: torch.Tensor, expected: torch.Tensor) -> dict[int, int]:
    """Counts the finite, non-zero differences in bins of a quarter of a decade, by `floor(4 * log10(difference))`."""
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    difference = (actual.to(wide) - expected.to(wide)).abs()
    bins = (difference[(difference > 0) & difference.isfinite()].log10() * 4).floor().long()
    if not len(bins):
        return {}
    lowest = int(bins.min())
    return {lowest + index: count for index, count in enumerate((bins - lowest).bincount().tolist()) if count}


def _where(shape: tuple[int, ...], spans: list[tuple[int, int]], count: int) -> str:
    """Describes where `count` mismatches lie, given their lowest and highest index in each dimension."""
    if count == 0:
        return "nowhere"
    if count == 1:
        return f"at one element, [{', '.join(str(low) for low, _ in spans)}]"
    # A narrow span means something only if that many scattered mismatches would be unlikely to fall into it.
    narrow = [
        high - low < size / 2 and ((high - low + 1) / size) ** (count - 1) < 0.01
        for size, (low, high) in zip(shape, spans, strict=True)
    ]
    if not any(narrow):
        return "everywhere" if count > math.prod(shape) / 4 else "scattered"
    slices = [
        (str(low) if low == high else f"{low}:{high + 1}") if tight else ":"
        for tight, (low, high) in zip(narrow, spans, strict=True)
    ]
    place = f"[{', '.join(slices)}]"
    if narrow.count(True) == 1:
        dim = narrow.index(True)
        low, high = spans[dim]
        if low == high and len(shape) > 1:
            return f"only in one {'column' if dim == len(shape) - 1 else 'row'}, {place}"
        if high == shape[dim] - 1:
            return f"only in the last tile, {place}"
    return f"only in {place}"
