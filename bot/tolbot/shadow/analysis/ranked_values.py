"""The values that two sides chose from: lined up for comparison, and run again to test what comes after the choice."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch

from tolbot.numerics.thresholds import EARLIER_VALUES_RATIO, MASK_VALUE_RATIO
from tolbot.shadow.analysis.choices import Elements, is_ranking, operands_of, source_of, values_at
from tolbot.shadow.analysis.chosen_operands import ChosenSide
from tolbot.shadow.analysis.execute import Buffers, execute, real_value
from tolbot.shadow.analysis.interpreter import Interpreter, RoundingConfig
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.tape.imported_values import gather
from tolbot.shadow.tape.kernels.gather import Selection
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, descendants, in_order
from tolbot.shadow.tape.storages import Storages

# These keep the order of a row, as long as any other operand is the same all along it.
_KEEP_ORDER = {"_softmax", "_log_softmax", "sigmoid", "exp", "log", "tanh", "neg", "add", "sub", "mul", "div"}
# These may come before or after a rounding, as long as any other operand is a number or is whole, like a zero point.
_SHIFTS = {"add", "sub", "clamp", "clamp_min", "clamp_max"}


class Rows(NamedTuple):
    """Some of the rows that an operator chose among, as they were before the steps `between`."""

    op: Op
    version: Version
    offsets: torch.Tensor
    between: tuple[Op, ...] = ()

    @property
    def real(self) -> torch.Tensor:
        return values_at(self.version, self.offsets)


class Group(NamedTuple):
    """The places at which each side's choice was made by one operator. Lists hold an item for each such side."""

    places: torch.Tensor
    rows: list[Rows]
    # For each place: its row, and the column that each side chose. A rounding has one column.
    row_at: torch.Tensor
    columns: list[torch.Tensor]

    @property
    def is_shared(self) -> bool:
        """Returns whether both sides chose among the very same values."""
        first, second = self.rows
        return first.version is second.version and torch.equal(first.offsets, second.offsets)

    def nearest(self, width: int) -> torch.Tensor:
        """Returns a mask of the chosen values and of about `width` more in each row, which lie nearest to them."""
        chosen = torch.zeros(self.rows[0].offsets.shape, dtype=torch.bool)
        for columns in self.columns:
            chosen[self.row_at, columns] = True
        near, is_plain = torch.zeros_like(chosen), torch.ones_like(chosen)
        for real in (rows.real for rows in self.rows):
            own = real.where(chosen & real.isfinite(), 0)
            distance = (real - own.sum(1, True) / chosen.sum(1, True)).abs()
            near.scatter_(1, distance.topk(min(width // len(self.rows), real.shape[1]), largest=False).indices, True)
            is_plain &= real.abs() <= MASK_VALUE_RATIO * own.abs().amax(1, True)
        return chosen | (near & is_plain)

    def lined_up(self, width: int) -> "Group":
        """Returns the group with each side's values from the step at which they are most alike.

        One side may rank logits and the other their softmax, or add a zero point before rounding and the other after.
        """
        mask = self.nearest(width)
        steps = [[(rows, rows.real[mask]) for rows in _steps_back(each)] for each in self.rows]
        pairs = sorted(product(*steps), key=lambda pair: sum(len(rows.between) for rows, _ in pair))
        distances = [_distance(first, second) for (_, first), (_, second) in pairs]
        best = next(at for at, distance in enumerate(distances) if distance <= EARLIER_VALUES_RATIO * min(distances))
        return self._replace(rows=[rows for rows, _ in pairs[best]])


def groups_of(sides: Sequence[ChosenSide], places: torch.Tensor) -> list[Group]:
    """Groups places by the operators that chose for these sides, the earliest first."""
    numbers, groups = torch.stack([side.op_at[places] for side in sides], 1), []
    for wanted in numbers.unique(dim=0):
        own = places[(numbers == wanted).all(1)]
        taken, row_at = torch.stack([side.row_at[own] for side in sides], 1).unique(dim=0, return_inverse=True)
        rows, columns = [], []
        for side, number, row_numbers in zip(sides, wanted.tolist(), taken.T, strict=True):
            op = side.ops[number]
            version = source_of(op).version
            assert version
            rows.append(Rows(op, version, side.rows[number][row_numbers]))
            columns.append(side.chosen[own].long() if is_ranking(op) else torch.zeros_like(own))
        groups.append(Group(own, rows, row_at, columns))
    return groups


def on_the_tape(storages: Storages, parts: Sequence[tuple[Rows, torch.Tensor]]) -> Ref:
    """Returns the masked values of several groups' rows as one vector on the tape."""
    starts: dict[Version, int] = {}
    for rows, _ in parts:
        starts.setdefault(rows.version, sum(version.length for version in starts))
    indices = torch.cat([rows.offsets[mask] + starts[rows.version] for rows, mask in parts])
    return gather(storages, Selection(list(map(_whole, starts)), indices), None)


def chooses_wrongly(side: ChosenSide, group: Group, index: int) -> bool:
    """Returns whether the operator's real result is not what its real operand demands. Equal values may swap."""
    op, source, real, _ = group.rows[index]
    result = op.outputs[-1].version
    assert result
    if result.dtype.itemsize == 1 and result.dtype.is_floating_point:
        return not torch.equal(
            values_at(source, real[group.row_at, 0]).to(result.dtype).double(), side.chosen[group.places]
        )
    right = execute(op, real_value)[result][side.offset_at[group.places]]
    if not is_ranking(op):
        return not torch.equal(right.double(), side.chosen[group.places])
    values = [values_at(source, real[group.row_at, columns]) for columns in (right, group.columns[index])]
    return op.arguments.get("sorted", True) and not torch.equal(*values)


class Tail:
    """One side's steps from the values that it chose among to the integers that the test compares."""

    def __init__(self, side: ChosenSide, rows: Sequence[Rows], checker: OpChecker, deadline: float) -> None:
        self._side, self._rows = side, rows
        targets, own = [_whole(each.version) for each in side.starts], {each.op for each in rows}
        sources = {each.version.op for each in rows}
        behind = in_order(ancestors((ref.version for ref in targets), stop=sources))
        # Other choices keep their real results.
        behind = [op for op in behind if op in own or not is_ranking(op)]
        steps = set(descendants(behind, own.union(*(each.between for each in rows)))) - sources
        inputs = sources | ({version.op for op in steps for version in op.reads} - steps)
        inputs |= {each.version.op for each in side.starts} - steps
        self._interpreter = Interpreter(targets, inputs, checker.without_measuring(), deadline)
        self._after_choosing = Interpreter(targets, inputs | own, checker.without_measuring(), deadline)
        self.others = inputs - sources

    def from_real_choices(self) -> torch.Tensor:
        """Returns the side's value at each place, had no step after its choices rounded."""
        return _at_places(self._side, self._after_choosing.run(RoundingConfig("tail", frozen=False)))

    def results(self, values: Sequence[torch.Tensor], around: Sequence[Rows]) -> torch.Tensor:
        """Returns the side's value at each place, had its rows held these values, and lain in `around`'s tensors."""
        given: Buffers = {}
        for rows, new, other in zip(self._rows, values, around, strict=True):
            if rows.version not in given:
                given[rows.version] = real_value(
                    (other if other.version.length == rows.version.length else rows).version
                )
            given[rows.version][rows.offsets] = new
        return _at_places(self._side, self._interpreter.run(RoundingConfig("tail", frozen=False, given=given)))


def chosen_in_float64(
    side: ChosenSide, given: Collection[Op], checker: OpChecker, deadline: float
) -> torch.Tensor | None:
    """Returns the side's value at each place in a float64 run that makes its own choices, or None if it can't run."""
    interpreter = Interpreter([_whole(each.version) for each in side.starts], given, checker, deadline)
    if any(op.kind is Kind.OPAQUE or not checker.check(op).runs for op in interpreter.ops):
        return None
    return _at_places(side, interpreter.run(RoundingConfig("free", frozen=False)))


def _at_places(side: ChosenSide, flats: Sequence[torch.Tensor]) -> torch.Tensor:
    results = torch.zeros_like(side.values)
    for each, flat in zip(side.starts, flats, strict=True):
        results[each.places] = flat[each.offsets].double()
    return results


def without_ties(group: Group, index: int) -> torch.Tensor:
    """Returns a side's real values, moved so slightly that only equal ones change order, and exact halves their code.

    A half that both sides have stays: if their codes differ, their rounding modes do.
    """
    rows = group.rows[index]
    real = rows.real.clamp(-1e300, 1e300)
    moved = real + (real.abs() + 1e-30) * 1e-8 * torch.linspace(1, 0.1, real.shape[1])
    return moved if is_ranking(rows.op) else moved.where(rows.real != group.rows[1 - index].real, real)


def _whole(version: Version) -> Ref:
    return Ref(version, version.dtype, (version.length,), (1,), 0)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    finite = first.isfinite() & second.isfinite()
    return float(((first - second)[finite].norm() / (first[finite].norm() + second[finite].norm())).nan_to_num(0.0))


def _steps_back(rows: Rows) -> Iterator[Rows]:
    """Yields the rows, and then the same before each earlier step that leaves the choice as it is."""
    is_ranked = is_ranking(rows.op)
    while True:
        yield rows
        op, shape = rows.version.op, rows.offsets.shape
        if not (op.traits.casts or op.name == "clone" or op.name in (_KEEP_ORDER if is_ranked else _SHIFTS)):
            return
        if op.trace or not op.reads or op.outputs[0].is_small_view or (op.written and op.traits.casts):
            return
        flat = rows.offsets.reshape(-1)
        operands = list(operands_of(Elements(rows.version, torch.arange(len(flat)), flat)))
        varying = [each for each in operands if not _is_neutral(each, shape, is_ranked)] if operands[1:] else operands
        if len(varying) != 1 or len(varying[0].offsets) != len(flat) or not varying[0].version.dtype.is_floating_point:
            return
        rows = Rows(rows.op, varying[0].version, varying[0].offsets.view(shape), (*rows.between, op))


def _is_neutral(operand: Elements, shape: torch.Size, is_ranked: bool) -> bool:
    values = operand.real.view(shape)
    return bool((values == values[:, :1]).all()) if is_ranked else not values.frac().any()
