"""Finds an array's elements, bit for bit and in order, as a strided view of a tensor."""

import math
from collections.abc import Iterator

import torch

from tolbot.numerics.thresholds import MAX_PARTIAL_MATCHES, SLICE_STEPS

_MAX_CHUNK_ELEMENTS = 1 << 20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(values: torch.Tensor) -> torch.Tensor:
    """Returns the bits of real floats as integers, normalised so that all NaNs are equal, and so are 0 and -0."""
    normalised = torch.where(values.isnan(), math.nan, values + 0) if values.itemsize > 1 else values
    return normalised.view(_INTEGERS[values.itemsize])


def views_of(source: torch.Tensor, wanted: torch.Tensor) -> list[torch.Tensor]:
    """Returns the flat indices of the first and the last view of `source` whose elements equal the flat `wanted`.

    A view is any slice with its dimensions in any order, however it was reshaped afterwards. The list is empty if no
    view matches, and has one item if only one does.
    """
    flat = source.reshape(-1)
    strides = {math.prod(source.shape[dim + 1 :]) for dim, size in enumerate(source.shape) if size > 1}
    search = _Search(flat, wanted, [step * stride for step in SLICE_STEPS for stride in sorted(strides)])
    for starts, offsets in search.extend((flat == wanted[0]).nonzero()[:, 0], torch.zeros(1).long()):
        return [start + offsets for start in sorted({int(starts[0]), int(starts[-1])})]
    return []


class _Search:
    """A search that grows a matching prefix by one prime factor of the length at a time, so it needs no shape."""

    def __init__(self, source: torch.Tensor, wanted: torch.Tensor, steps: list[int]) -> None:
        self._source, self._wanted, self._steps = source, wanted, steps
        self._tried: set[tuple[int, int, int]] = set()

    def extend(
        self, starts: torch.Tensor, offsets: torch.Tensor, outer_step: int = 0
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the starts and offsets of each full match that extends the prefix at these `offsets`.

        `outer_step` is the step that would continue the prefix's outermost dimension.
        """
        state = len(offsets), int(offsets[-1]), int(offsets.sum())
        if not len(starts) or state in self._tried or len(self._tried) >= MAX_PARTIAL_MATCHES:
            return
        self._tried.add(state)
        if len(offsets) == len(self._wanted):
            yield starts, offsets
            return
        for count in _prime_factors(len(self._wanted) // len(offsets)):
            for step in dict.fromkeys(filter(None, (outer_step, *self._steps))):
                heads = torch.arange(count) * step
                remaining = self._matching(starts, heads[1:2], len(offsets))
                if len(remaining):
                    grown = (heads[:, None] + offsets).reshape(-1)
                    yield from self.extend(
                        self._matching(remaining, grown[len(offsets) :], len(offsets)), grown, step * count
                    )

    def _matching(self, starts: torch.Tensor, offsets: torch.Tensor, first: int) -> torch.Tensor:
        """Returns the starts from which these offsets hold the wanted values, from index `first` on."""
        starts = starts[(starts + offsets.min() >= 0) & (starts + offsets.max() < len(self._source))]
        done = 0
        while done < len(offsets) and len(starts):
            chunk = offsets[done : done + max(min(8 * done + 8, _MAX_CHUNK_ELEMENTS // len(starts)), 1)]
            wanted = self._wanted[first + done :][: len(chunk)]
            starts = starts[(self._source[starts[:, None] + chunk] == wanted).all(1)]
            done += len(chunk)
        return starts


def _prime_factors(number: int) -> list[int]:
    """Returns the distinct prime factors, in ascending order."""
    factors = []
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
    return list(dict.fromkeys([*factors, number] if number > 1 else factors))
