"""An index of the values that left torch, by which an array, a list, a number or a loaded tensor is traced back.

An origin is a whole tensor, a view of one, or a concatenation of several, in order. Narrow floats often match by
accident, so only tensors that were seen to leave count, and only matches that chance would not give.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from tolbot.numerics.thresholds import (
    BITS_BEYOND_CHANCE,
    DISTINCT_ROUND_VALUES,
    ENOUGH_DIGITS,
    FIRST_VALUES,
    RECENT_EXITS,
)
from tolbot.shadow.tape.kernels.gather import Selection
from tolbot.shadow.tape.ops import Ref
from tolbot.shadow.tape.view_search import bits_of, views_of
from tolbot.tensors.dtypes import bits, typed_precision


class ExportedValue(NamedTuple):
    ref: Ref
    # The Python number that it left as, or None for an array, a list or a file.
    number: float | complex | None


class ExportedValues:
    def __init__(self) -> None:
        self._exits: list[ExportedValue] = []
        self._by_identity: dict[int, ExportedValue] = {}
        # For each dtype that was asked for: how many exits are indexed, and those that start with each value.
        self._by_first: dict[torch.dtype, tuple[int, dict[int, list[int]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._exits)

    @property
    def refs(self) -> list[Ref]:
        return [left.ref for left in self._exits]

    @property
    def arrays(self) -> list[Ref]:
        """The tensors that left whole, and not as one number."""
        return [left.ref for left in self._exits if left.number is None]

    def add(self, ref: Ref, result: object) -> None:
        left = ExportedValue(ref, result if isinstance(result, float | complex) else None)
        if left.number is not None:
            self._by_identity[id(result)] = left
        if math.prod(ref.size):
            self._exits.append(left)

    def of_number(self, number: object) -> Ref | None:
        """Returns the tensor that `.item()` or `float()` made this very object from, however round its value."""
        left = self._by_identity.get(id(number))
        return left and left.ref

    def origins(self, values: torch.Tensor) -> list[Selection]:
        """Returns where these values came from: nowhere, one place, or two that both fit."""
        if not self._exits or not values.numel() or not (values.is_floating_point() or values.is_complex()):
            return []
        values = _reals(values.cpu())
        sample = values.reshape(-1)[:FIRST_VALUES].double()
        distinct, typed = len(sample.unique()), typed_precision(sample)
        if typed and (not typed[0] or typed[1] <= ENOUGH_DIGITS) and distinct < DISTINCT_ROUND_VALUES:
            return []
        # A cast outside torch may have rounded them, but an exact match is the likelier.
        for rounded in (False, True):
            if found := self._joined(values, rounded) or self._viewed(values, rounded, distinct):
                return found
        return []

    def held(self, number: int, dtype: torch.dtype, rounded: bool) -> torch.Tensor | None:
        """Returns the bits of an exit in that dtype. None if the cast would round, unless it may."""
        ref = self._exits[number].ref
        return bits_of(_reals(ref.real).to(dtype)) if rounded or bits(ref.dtype) <= bits(dtype) else None

    def _viewed(self, values: torch.Tensor, rounded: bool, distinct: int) -> list[Selection]:
        wanted, found = bits_of(values).reshape(-1), list[Selection]()
        large = [n for n, left in enumerate(self._exits) if _length(left.ref) >= max(len(wanted), 2)]
        for number in reversed(large[-RECENT_EXITS:]):
            ref = self._exits[number].ref
            surprise = distinct * min(bits(ref.dtype), bits(values.dtype)) - math.log2(_length(ref))
            if surprise >= BITS_BEYOND_CHANCE and (held := self.held(number, values.dtype, rounded)) is not None:
                found += (Selection([ref], index) for index in views_of(held, wanted))
        return _distinct(found)

    def _joined(self, values: torch.Tensor, rounded: bool) -> list[Selection]:
        """Finds whole tensors that make up the values: one, or several that were joined along any dimension."""
        for dim in range(max(values.ndim, 1)):
            pieces = _Pieces(self, values, dim, rounded)
            whole = [[number] for number, length in pieces.at(0) if length == values.numel()]
            if runs := whole[::-1] or pieces.runs():
                return _distinct([Selection([self._exits[n].ref for n in run], pieces.index(run)) for run in runs])
        return []

    def starting_with(self, dtype: torch.dtype) -> dict[int, list[int]]:
        done, table = self._by_first.get(dtype, (0, {}))
        for number in range(done, len(self._exits)):
            real = _reals(self._exits[number].ref.real)
            table.setdefault(int(bits_of(real[(0,) * real.ndim].to(dtype))), []).append(number)
        self._by_first[dtype] = len(self._exits), table
        return table


class _Pieces:
    """Splits an array, along one dimension, into tensors that left torch one after another."""

    def __init__(self, exits: ExportedValues, values: torch.Tensor, dim: int, rounded: bool) -> None:
        self._exits, self._values, self._dim, self._rounded = exits, values, dim, rounded
        self._wanted = self._in_order(bits_of(values))

    def at(self, start: int, after: int = -1, before: float = math.inf, order: int = 1) -> Iterator[tuple[int, int]]:
        """Yields the number and the length of each exit between those two whose values stand at `start`."""
        numbers = self._exits.starting_with(self._values.dtype).get(int(self._wanted[start]), [])
        for number in numbers[bisect_right(numbers, after) : bisect_left(numbers, before)][::order]:
            held = self._exits.held(number, self._values.dtype, self._rounded)
            if held is not None and torch.equal(self._in_order(held), self._wanted[start : start + held.numel()]):
                yield number, held.numel()

    def runs(self) -> list[list[int]]:
        """Returns the latest and the earliest exits that fit. A loop leaves at even steps, which settles a tie."""
        earliest, starts = list[int](), [0]
        while starts[-1] < len(self._wanted):
            if (piece := next(self.at(starts[-1], after=earliest[-1] if earliest else -1), None)) is None:
                return []
            earliest.append(piece[0])
            starts.append(starts[-1] + piece[1])
        latest = list[int]()
        for start, end in reversed(list(pairwise(starts))):
            fitting = self.at(start, before=latest[-1] if latest else math.inf, order=-1)
            latest.append(next(number for number, length in fitting if length == end - start))
        both = [latest[::-1], earliest]
        return [run for run in both if len({b - a for a, b in pairwise(run)}) == 1] or both

    def index(self, run: list[int]) -> torch.Tensor:
        """Returns, for each element of the array, its flat index in the concatenation of these exits."""
        refs = self._exits.refs
        shapes = [_shape(refs[number]) for number in run]
        parts = torch.arange(len(self._wanted)).split([math.prod(shape) for shape in shapes])
        taken = torch.cat([self._in_order(part.view(shape)) for part, shape in zip(parts, shapes, strict=True)])
        places = self._in_order(torch.arange(len(taken)).view(self._values.shape))
        return torch.empty_like(taken).index_copy_(0, places, taken)

    def _in_order(self, tensor: torch.Tensor) -> torch.Tensor:
        """A piece with fewer dimensions than the array was stacked, and is in order as it is."""
        return (tensor.movedim(self._dim, 0) if self._dim and tensor.ndim == self._values.ndim else tensor).reshape(-1)


def _distinct(found: list[Selection]) -> list[Selection]:
    """Returns the first, and the first other that doesn't read the same elements."""
    others = (other for other in found[1:] if not other.reads_as(found[0]))
    return [*found[:1], *filter(None, [next(others, None)])]


def _reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _shape(ref: Ref) -> tuple[int, ...]:
    return (*ref.size, 2) if ref.dtype.is_complex else ref.size


def _length(ref: Ref) -> int:
    return math.prod(_shape(ref))
