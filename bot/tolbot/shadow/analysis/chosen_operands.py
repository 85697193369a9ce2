"""Reads one failing call of a check on tokens, indices or codes, and finds the choice behind each that differs."""

from functools import partial
from typing import NamedTuple

import torch

from tolbot.capture.stored_values import stored_operand
from tolbot.capture.watcher import Outcome
from tolbot.model.equalities import EQUALITY
from tolbot.shadow.analysis.choices import Elements, choices_behind, holds_codes, rows_of, values_at
from tolbot.shadow.analysis.histories import Pick
from tolbot.shadow.tape.exported_integers import ExportedIntegers
from tolbot.shadow.tape.ops import Kind, Op, ancestors
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.shadow.tape.storages import is_plain
from tolbot.tensors.chunks import unravel
from tolbot.tensors.integers import MISSING, differing, holds_integers, side_by_side
from tolbot.tensors.statistics import mismatches


class ChosenSide:
    """One operand at the places where the two differ. A place is a position in that list."""

    def __init__(self, text: str, values: torch.Tensor, starts: list[Elements], is_stored: bool) -> None:
        self.text, self.values, self.starts, self.is_stored = text, values, starts, is_stored
        # The operators that chose its values, and the offsets of the rows that each chose among.
        self.ops: list[Op] = []
        self.rows: list[torch.Tensor] = []
        # For each place: its operator's number or -1, its row, its offset in that operator's result, and the result.
        self.op_at, self.row_at, self.offset_at = (torch.full(values.shape, -1) for _ in range(3))
        self.chosen = torch.zeros_like(values)
        found = choices_behind(starts, len(values))
        for op in sorted({each.version.op for each in found}, key=lambda op: op.index):
            own = [each for each in found if each.version.op is op]
            places, offsets = torch.cat([each.places for each in own]), torch.cat([each.offsets for each in own])
            rows, self.row_at[places] = rows_of(Elements(own[0].version, places, offsets))
            self.op_at[places], self.offset_at[places] = len(self.ops), offsets
            self.chosen[places] = values_at(own[0].version, offsets)
            self.ops.append(op)
            self.rows.append(rows)

    def pick(self, place: int) -> Pick | None:
        if (number := int(self.op_at[place])) < 0:
            return None
        return Pick(self.ops[number], int(self.row_at[place]), len(self.rows[number]), int(self.values[place]))


class ChosenOperands(NamedTuple):
    sides: list[ChosenSide]
    shape: tuple[int, ...]
    # For each place: its flat index in the operands, and whether only one of them has a value there.
    indices: torch.Tensor
    is_extra: torch.Tensor
    # A side's rows are in order of value, and not in the order in which they left torch, as after `sorted(indices)`.
    is_sorted_in_python: bool

    def position(self, place: int) -> tuple[int, ...]:
        return unravel(int(self.indices[place]), self.shape)

    def describe(self, place: int) -> str:
        """Returns a clause with the place's position and both values."""
        first, second = (f"`{side.text}` has {float(side.values[place]):.10g}" for side in self.sides)
        return f"{f'at {list(self.position(place))}, ' * bool(self.shape)}{first} and {second}"


def read_choices(recording: TapeRecorder, integers: ExportedIntegers, outcome: Outcome) -> ChosenOperands | None:
    """Returns None unless the operands are integers or codes that differ, and a ranking or a rounding chose some."""
    comparison, storages = outcome.comparison, recording.storages
    given = comparison.written or (comparison.actual, comparison.expected)
    are_codes = (isinstance(x, torch.Tensor) and is_plain(x) and holds_codes(storages.read(x)) for x in given)
    if comparison.bound or comparison.ratio or not (all(map(holds_integers, given)) or all(are_codes)):
        return None
    try:
        broadcast = comparison.comparator == EQUALITY or not comparison.mismatch
        values = side_by_side(given, broadcast=broadcast)
        addresses = side_by_side(given, broadcast=broadcast, read=partial(integers.origins, storages))
    except ValueError:
        return None
    differs = differing(*values) & mismatches(*values, outcome.resolution.tolerance, comparison.equal_nan)
    if not differs.any():
        return None
    is_extra = (values[0] == MISSING) != (values[1] == MISSING)
    indices, stored = (differs | is_extra).reshape(-1).nonzero()[:, 0], stored_operand(outcome)

    compared = {group[0] for origins in addresses for group in integers.by_version(origins.reshape(-1))}
    decides_in_python = any(ref.version not in compared for ref in integers.refs)

    def side_of(index: int, origins: torch.Tensor) -> ChosenSide:
        starts = [Elements(*group) for group in integers.by_version(origins.reshape(-1)[indices])]
        is_stored = stored.side == index if stored else not decides_in_python and _is_only_data(starts, recording)
        return ChosenSide(outcome.site.sides[index], values[index].reshape(-1)[indices], starts, is_stored)

    sides = [side_of(index, addresses[index]) for index in (0, 1)]
    for index, side in enumerate(sides):
        if not side.is_stored and (lost := (side.op_at < 0) & (side.values != MISSING)).any():
            origins, at = addresses[index].flatten().clone(), indices[lost]
            origins[at] = integers.origins_by_value(values[index]).flatten()[at]
            sides[index] = side_of(index, origins)
    if not any(side.ops for side in sides):
        return None
    is_sorted = any(isinstance(x, list | tuple) and _is_sorted(values[i], addresses[i]) for i, x in enumerate(given))
    return ChosenOperands(sides, tuple(differs.shape), indices, is_extra.reshape(-1)[indices], is_sorted)


def _is_sorted(values: torch.Tensor, addresses: torch.Tensor) -> bool:
    steps = values.diff()[values[..., 1:] != MISSING]
    return bool(((steps >= 0).all() or (steps <= 0).all()) and (addresses.diff()[values[..., 1:] != MISSING] < 0).any())


def _is_only_data(starts: list[Elements], recording: TapeRecorder) -> bool:
    """Returns whether a side is data, such as labels, that can't have been worked out from what left torch."""
    ops = ancestors(each.version for each in starts)
    is_data = all(op.kind is Kind.DATA or op.traits.moves for op in ops)
    is_older = all(op.code is None for op in ops if op.kind is Kind.DATA)
    return bool(ops) and is_data and (is_older or not (recording.exported or recording.has_children))
