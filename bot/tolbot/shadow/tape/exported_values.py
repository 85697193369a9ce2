"""An index of exported values (tensors that left torch), for finding the origin of an array, list, number or file.

An origin is a whole tensor, a view of one, or a concatenation of several, in order. Low-precision floats often match by
coincidence, so only tensors that were seen to be exported count, and only matches too unlikely to be a coincidence.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from tolbot.numerics.thresholds import (
    MIN_DISTINCT_ROUND_VALUES,
    MIN_LITERAL_DIGITS,
    MIN_MATCH_BITS,
    RECENT_EXPORTS,
    VARIETY_SAMPLE_SIZE,
)
from tolbot.shadow.tape.kernels.gather import Selection
from tolbot.shadow.tape.ops import Ref
from tolbot.shadow.tape.view_search import bits_of, views_of
from tolbot.tensors.dtypes import bits, literal_precision


class ExportedValue(NamedTuple):
    """A tensor whose values left torch, as through `.numpy()`, `.tolist()`, `.item()` or pickling."""

    ref: Ref
    # The Python number that it was exported as, or None for an array, a list or a file.
    number: float | complex | None


class ExportedValues:
    """A test's exported values, in the order in which they were exported."""

    def __init__(self) -> None:
        self._exports: list[ExportedValue] = []
        self._by_identity: dict[int, ExportedValue] = {}
        # For each dtype queried so far: how many exports are indexed, and their positions by first element.
        self._by_first_element: dict[torch.dtype, tuple[int, dict[int, list[int]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._exports)

    @property
    def refs(self) -> list[Ref]:
        return [export.ref for export in self._exports]

    @property
    def arrays(self) -> list[Ref]:
        """Returns the tensors that were exported whole, not as a single Python number."""
        return [export.ref for export in self._exports if export.number is None]

    def add(self, ref: Ref, result: object) -> None:
        """Records that `ref` was exported, and that `result` is the Python object that it became."""
        export = ExportedValue(ref, result if isinstance(result, float | complex) else None)
        if export.number is not None:
            self._by_identity[id(result)] = export
        if math.prod(ref.size):
            self._exports.append(export)

    def origin_of_number(self, number: object) -> Ref | None:
        """Returns the tensor that `.item()` or `float()` made this very object from, even if its value is round."""
        export = self._by_identity.get(id(number))
        return export and export.ref

    def origins(self, values: torch.Tensor) -> list[Selection]:
        """Returns the origins of these values: none, one, or two that match equally well.

        A few short, round values are taken for literals, and have no origin.
        """
        if not self._exports or not values.numel() or not (values.is_floating_point() or values.is_complex()):
            return []
        values = _as_real(values.cpu())
        sample = values.reshape(-1)[:VARIETY_SAMPLE_SIZE].double()
        distinct, typed = len(sample.unique()), literal_precision(sample)
        if typed and (not typed[0] or typed[1] <= MIN_LITERAL_DIGITS) and distinct < MIN_DISTINCT_ROUND_VALUES:
            return []
        # A cast outside torch may have rounded the values, but an exact match is likelier, so it is tried first.
        for rounded in (False, True):
            if found := self._find_concatenations(values, rounded) or self._find_views(values, rounded, distinct):
                return found
        return []

    def bits_as(self, position: int, dtype: torch.dtype, rounded: bool) -> torch.Tensor | None:
        """Returns the bits of an export, cast to `dtype`. Returns None for a downcast, unless `rounded` allows it."""
        ref = self._exports[position].ref
        return bits_of(_as_real(ref.real).to(dtype)) if rounded or bits(ref.dtype) <= bits(dtype) else None

    def _find_views(self, values: torch.Tensor, rounded: bool, distinct: int) -> list[Selection]:
        """Finds the values as a strided view of a recent export, if such a match can't be a coincidence."""
        wanted, found = bits_of(values).reshape(-1), list[Selection]()
        large = [n for n, export in enumerate(self._exports) if _length(export.ref) >= max(len(wanted), 2)]
        for position in reversed(large[-RECENT_EXPORTS:]):
            ref = self._exports[position].ref
            surprise = distinct * min(bits(ref.dtype), bits(values.dtype)) - math.log2(_length(ref))
            if surprise >= MIN_MATCH_BITS and (cast := self.bits_as(position, values.dtype, rounded)) is not None:
                found += (Selection([ref], index) for index in views_of(cast, wanted))
        return _distinct(found)

    def _find_concatenations(self, values: torch.Tensor, rounded: bool) -> list[Selection]:
        """Finds whole exports that make up the values: one, or several concatenated along any dimension."""
        for dim in range(max(values.ndim, 1)):
            pieces = _Pieces(self, values, dim, rounded)
            whole = [[position] for position, length in pieces.matches_at(0) if length == values.numel()]
            if runs := whole[::-1] or pieces.runs():
                return _distinct([Selection([self._exports[n].ref for n in run], pieces.index(run)) for run in runs])
        return []

    def by_first_element(self, dtype: torch.dtype) -> dict[int, list[int]]:
        """Returns the positions of the exports, keyed by the bits of their first element cast to `dtype`."""
        done, table = self._by_first_element.get(dtype, (0, {}))
        for position in range(done, len(self._exports)):
            real = _as_real(self._exports[position].ref.real)
            table.setdefault(int(bits_of(real[(0,) * real.ndim].to(dtype))), []).append(position)
        self._by_first_element[dtype] = len(self._exports), table
        return table


class _Pieces:
    """Splits an array, along one dimension, into tensors that were exported one after another."""

    def __init__(self, exported: ExportedValues, values: torch.Tensor, dim: int, rounded: bool) -> None:
        self._exported, self._values, self._dim, self._rounded = exported, values, dim, rounded
        self._wanted = self._in_order(bits_of(values))

    def matches_at(
        self, start: int, after: int = -1, before: float = math.inf, order: int = 1
    ) -> Iterator[tuple[int, int]]:
        """Yields the position and length of each export that matches the array's elements from `start` on.

        Only exports at positions strictly between `after` and `before` count. An `order` of -1 yields the latest first.
        """
        positions = self._exported.by_first_element(self._values.dtype).get(int(self._wanted[start]), [])
        for position in positions[bisect_right(positions, after) : bisect_left(positions, before)][::order]:
            cast = self._exported.bits_as(position, self._values.dtype, self._rounded)
            if cast is not None and torch.equal(self._in_order(cast), self._wanted[start : start + cast.numel()]):
                yield position, cast.numel()

    def runs(self) -> list[list[int]]:
        """Returns the latest and the earliest sequence of exports that make up the array.

        A loop exports at regular intervals, so an evenly spaced sequence wins over one that isn't.
        """
        earliest, starts = list[int](), [0]
        while starts[-1] < len(self._wanted):
            if (piece := next(self.matches_at(starts[-1], after=earliest[-1] if earliest else -1), None)) is None:
                return []
            earliest.append(piece[0])
            starts.append(starts[-1] + piece[1])
        latest = list[int]()
        for start, end in reversed(list(pairwise(starts))):
            matches = self.matches_at(start, before=latest[-1] if latest else math.inf, order=-1)
            latest.append(next(position for position, length in matches if length == end - start))
        both = [latest[::-1], earliest]
        return [run for run in both if len({b - a for a, b in pairwise(run)}) == 1] or both

    def index(self, run: list[int]) -> torch.Tensor:
        """Returns, for each element of the array, its flat index in the concatenation of these exports."""
        refs = self._exported.refs
        shapes = [_shape(refs[position]) for position in run]
        parts = torch.arange(len(self._wanted)).split([math.prod(shape) for shape in shapes])
        taken = torch.cat([self._in_order(part.view(shape)) for part, shape in zip(parts, shapes, strict=True)])
        places = self._in_order(torch.arange(len(taken)).view(self._values.shape))
        return torch.empty_like(taken).index_copy_(0, places, taken)

    def _in_order(self, tensor: torch.Tensor) -> torch.Tensor:
        """Flattens a tensor with the split dimension outermost.

        A piece with fewer dimensions than the array was stacked, so it is already in that order.
        """
        return (tensor.movedim(self._dim, 0) if self._dim and tensor.ndim == self._values.ndim else tensor).reshape(-1)


def _distinct(found: list[Selection]) -> list[Selection]:
    """Returns the first selection, and the first of the others that reads different elements, if any does."""
    others = (other for other in found[1:] if not other.same_elements_as(found[0]))
    return [*found[:1], *filter(None, [next(others, None)])]


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _shape(ref: Ref) -> tuple[int, ...]:
    return (*ref.size, 2) if ref.dtype.is_complex else ref.size


def _length(ref: Ref) -> int:
    return math.prod(_shape(ref))
