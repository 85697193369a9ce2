"""What a choice was given of earlier choices, as each step of a generation is given the tokens before it."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache, reduce
from itertools import islice
from operator import or_
from typing import NamedTuple

import torch

from tolbot.shadow.analysis.choices import is_ranking
from tolbot.shadow.tape.ops import Kind, Op, ancestors, in_order

_TOKEN_DTYPES = torch.int32, torch.int64


class Pick(NamedTuple):
    """One side's choice at one position."""

    op: Op
    # Which of the operator's rows it is from, and how many there are.
    row: int
    rows: int
    value: int


class Parting(NamedTuple):
    """A position at which the sides differ, with the choice of each side that could be followed."""

    # None in an earlier call of the check.
    position: tuple[int, ...] | None
    picks: list[Pick | None]


class Histories:
    """Tells which differences only follow from an earlier one."""

    def __init__(self, tape: Sequence[Op]) -> None:
        self._tape = tape
        self._of, self._given_to = cache(self._history), cache(_integers_given)
        self._next_inputs = cache(self._inputs_after)

    def earlier_turns(self, ops: Collection[Op]) -> set[Op]:
        """Returns the rankings behind these that the same code made, as in earlier turns of a loop."""
        sites = set(map(_site, ops))
        return {earlier for op in ops for earlier in self._of(op)[0] if _site(earlier) in sites}

    def is_given(self, later: Op, earlier: Pick) -> bool:
        """Returns whether a choice depends on an earlier one: on the tape, or by its value through Python."""
        rankings, numbers = self._of(later)
        if earlier.op in rankings:
            return True
        # Another prompt may hold the token by chance, but seldom as the last of the very next input.
        next_inputs = (given if earlier.rows > 1 else given[-1:] for given in self._next_inputs(earlier.op))
        is_passed_on = any(earlier.value in given for given in next_inputs)
        return is_passed_on and any(at > earlier.op.index and earlier.value in given for at, given in numbers)

    def may_follow(self, later: Parting, earlier: Parting) -> bool:
        """Returns False if no choice of the later operators can depend on one of the earlier ones."""
        pairs = ((self._of(now.op), then.op) for now, then in _pairs(later, earlier))
        return all(op in rankings or (numbers and numbers[-1][0] > op.index) for (rankings, numbers), op in pairs)

    def follows(self, later: Parting, earlier: Parting) -> bool:
        """Returns whether a difference is in the same sequence as an earlier one, and each side was given its own."""
        pairs = _pairs(later, earlier)
        if not pairs or not _in_one_sequence(later, earlier, pairs):
            return False
        if not all(self.is_given(now.op, then) for now, then in pairs):
            return False
        # One prompt that both sides get may hold both tokens by chance.
        inputs = [[given for at, given in self._of(now.op)[1] if at > then.op.index] for now, then in pairs]
        return len(pairs) == 1 or inputs[0] != inputs[1] or all(then.op in self._of(now.op)[0] for now, then in pairs)

    def have_parted(self, first: Op, second: Op) -> bool:
        """Returns whether each of two choices was given an earlier token that the other was not."""
        sites = _site(first), _site(second)
        chosen = set(_results(op for op in self._tape if _site(op) in sites and is_ranking(op)))
        # A loop with no cache is given all its tokens again at each step.
        given = [
            [tuple(filter(chosen.__contains__, numbers)) for _, numbers in self._of(op)[1]] for op in (first, second)
        ]
        mine, theirs = (
            Counter(_results(self.earlier_turns([op]))) | reduce(or_, map(Counter, own), Counter[int]())
            for op, own in zip((first, second), given, strict=True)
        )
        # A loop with a cache is given one token at a time, which shows no order.
        orders = set(filter(None, map(_longest, given)))
        return bool(mine - theirs and theirs - mine) or (mine == theirs and len(orders) > 1)

    def _inputs_after(self, op: Op) -> list[tuple[int, ...]]:
        """Returns the integers that came from Python in the next two turns of a loop, since two sides may alternate."""
        found, turns = [], 0
        for later in islice(self._tape, op.index + 1, None):
            found += self._given_to(later)
            if (turns := turns + (_site(later) == _site(op))) == 2:
                break
        return found

    def _history(self, op: Op) -> tuple[set[Op], list[tuple[int, tuple[int, ...]]]]:
        """Returns the rankings behind an operator, and the integers that came from Python, by their time."""
        behind = ancestors(op.reads)
        numbers = [(each.index, given) for each in in_order(behind) for given in self._given_to(each)]
        return set(filter(is_ranking, behind)), numbers


def _pairs(later: Parting, earlier: Parting) -> list[tuple[Pick, Pick]]:
    return [(now, then) for now, then in zip(later.picks, earlier.picks, strict=True) if now and then]


def _site(op: Op) -> object:
    return op.code, op.line, op.instruction, op.name


def _results(rankings: Iterable[Op]) -> list[int]:
    return [value for op in rankings for value in op.outputs[-1].real.reshape(-1).tolist()]


def _longest(given: list[tuple[int, ...]]) -> tuple[int, ...]:
    return max((numbers for numbers in given if numbers[1:]), key=len, default=())


def _integers_given(op: Op) -> list[tuple[int, ...]]:
    """Returns the integers of a new tensor, or each row that an operator reads of a table, as in `table[token]`."""
    if op.kind is Kind.DATA:
        typed = (ref for ref in op.outputs if ref.dtype in _TOKEN_DTYPES and op.code and not (op.kernel or op.weight))
        return [numbers for ref in typed if (numbers := tuple(ref.real.reshape(-1).tolist()))]
    if op.name in ("full", "fill", "scalar_tensor") and not op.outputs[0].inexact:
        return [(value,) for value in op.arguments.values() if type(value) is int]
    rows = ((ref, math.prod(ref.size)) for ref in op.inputs if ref.inexact)
    return [
        (ref.offset // size,)
        for ref, size in rows
        if ref.version and 1 < size < ref.version.length and not ref.offset % size and not ref.version.op.modules
    ]


def _in_one_sequence(later: Parting, earlier: Parting, pairs: list[tuple[Pick, Pick]]) -> bool:
    """A sequence runs along the last dimension of the operands, or stays in one row of a batch."""
    same_rows = all(now.row == then.row or now.rows != then.rows for now, then in pairs)
    if later.position and earlier.position and len(later.position) > 1:
        in_a_batch = all(now.rows == then.rows > 1 for now, then in pairs)
        return later.position[:-1] == earlier.position[:-1] or (in_a_batch and same_rows)
    return same_rows
