"""Finds the differences behind one call of a bound, and says where that account may be incomplete.

The tape shows what torch subtracted. The source says which of numpy's and Python's subtractions may count, and the
figure's value which of their turns it was.
"""

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from tolbot.capture.sites.differences import Subtraction
from tolbot.capture.sites.error_operands import Measure
from tolbot.capture.sites.expressions import may_join_several
from tolbot.capture.sites.syntax import position_of
from tolbot.capture.watcher import Outcome
from tolbot.numerics.scales import ANGLE, COSINE, DECIBELS
from tolbot.numerics.thresholds import BORNE_OUT
from tolbot.shadow.analysis.bound_differences import (
    Adjustment,
    Difference,
    differences_behind,
    figure_without,
    is_a_number,
    values_in,
)
from tolbot.shadow.analysis.bound_tolerance import reproduces
from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.tape import imported_values
from tolbot.shadow.tape.ops import Op, Ref, ancestors
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.shadow.tape.storages import is_plain
from tolbot.tensors.conversion import is_numeric
from tolbot.tensors.internals.modes import unobserved

_FURTHER_TERM = "it has a further term, which could not be followed"


@dataclass
class Unfolded:
    # The differences that the figure may measure, the likeliest first, and whether it surely measures that one.
    differences: list[Difference] = field(default_factory=list)
    is_certain: bool = False
    # The figure and the limit of a ceiling, in the test's own unit.
    ceiling: tuple[float, torch.Tensor] | None = None
    # Why the figure may hold more than those differences.
    doubt: str | None = None


class Unfolding:
    def __init__(self, recording: TapeRecorder, outcome: Outcome, passed: bool) -> None:
        comparison = outcome.comparison
        assert comparison.bound and comparison.claim and comparison.inequality
        self._recording, self._origins, self._passed = recording, outcome.site.origins, passed
        self._bound, self._claim, self._frame = comparison.bound, comparison.claim, comparison.frame
        self._figure, self._limit = comparison.inequality
        self._is_floor = bool(self._bound.scale and self._bound.scale.to_floor)
        self._found = Unfolded()

    def unfold(self, error: float) -> Unfolded:
        """`error` is the figure as the check holds it. A call that passes only needs its latest difference."""
        found = self._found
        with unobserved():
            if not self._is_floor:
                found.ceiling = float(values_in(self._figure).max()), values_in(self._limit)
            turns = {one: self._turns(one) for one in self._bound.subtractions if one}
            if self._claim.is_tally:
                return Unfolded()
            seen = self._on_the_tape()
            if self._passed:
                found.differences = seen or [latest for each in turns.values() for latest in each[-1:]]
                return found
            self._choose(seen, turns)
        if not found.differences and not found.doubt and (sides := self._by_the_source()):
            found.differences, found.is_certain = [sides], True
        with unobserved():
            found.doubt = found.doubt or self._doubt_of_the_metric(error)
            is_read_whole = self._bound.subtractions and all(self._bound.subtractions) and not self._may_join()
            if found.differences and not is_read_whole:
                found.differences += self._others_in_the_test(found.differences)
        return found

    def _may_join(self) -> bool:
        return may_join_several(self._claim.figure) or len(self._bound.subtractions) > 1

    def _is_test_code(self, op: Op) -> bool:
        return op.code is not None and self._origins.is_test_file(op.code.co_filename)

    def _snapshot(self, operand: object) -> imported_values.Value:
        return imported_values.snapshot(self._recording.storages, self._recording.exits, operand)

    def _on_the_tape(self) -> list[Difference]:
        is_readable = not isinstance(self._figure, torch.Tensor) or is_plain(self._figure)
        value = self._snapshot(self._figure) if is_readable and not _is_an_array(self._figure) else None
        figure = self._recording.numbers.get(value) if isinstance(value, float) else value
        seen = differences_behind(figure, self._is_test_code) if isinstance(figure, Ref) else []
        if isinstance(figure, Ref) and seen and not self._passed:
            rest, limits = figure_without(figure, seen), values_in(self._limit)
            if bool((rest < limits if self._is_floor else rest > limits).any()):
                self._found.doubt = _FURTHER_TERM
                return []
        return seen

    def _turns(self, subtraction: Subtraction) -> list[Difference]:
        """Returns the times that it ran, in order. In the inequality itself, only those of this call can count."""
        log, node, file = self._recording.subtractions, subtraction.node, subtraction.filename
        batches = log.batches((file, position_of(node)))
        steps = [(isinstance(s.op, ast.Div), log.batches((file, position_of(s)))) for s in subtraction.adjustments]
        is_inline = any(part is node for part in ast.walk(self._claim.node))
        turns = []
        for back in range(min(len(batches), 1) if is_inline or self._passed else len(batches), 0, -1):
            pairs, place = batches[-back], (file, node.lineno)
            fitting = ((divides, own[-back]) for divides, own in steps if len(own) >= back)
            terms = [(divides, [by for _, by in own]) for divides, own in fitting if len(own) == len(pairs)]
            if len(pairs) > 1 and all(is_a_number(value) for pair in pairs for value in pair):
                lefts, rights = map(list, zip(*pairs, strict=True))
                turns.append(Difference(lefts, rights, tuple(Adjustment(*term) for term in terms), place=place))
                continue
            for turn, pair in enumerate(pairs):
                turns.append(Difference(*pair, tuple(Adjustment(d, by[turn]) for d, by in terms), place=place))
        return turns if turns or self._passed else list(self._operators_at(subtraction))

    def _operators_at(self, subtraction: Subtraction) -> Iterator[Difference]:
        """Library code and calls are not rewritten, so there only torch's operators show."""
        node = subtraction.node
        for op in self._recording.storages.ops:
            if op.code and op.code.co_filename == subtraction.filename and 0 <= op.line - node.lineno <= _lines(node):
                subtracts = op.name in ("sub", "dist", "mse_loss") and len(op.inputs) == 2 and not op.written
                yield from [Difference(op.inputs[0], op.inputs[1], op=op)] if subtracts else ()

    def _choose(self, seen: list[Difference], turns: dict[Subtraction, list[Difference]]) -> None:
        """A figure that joins nothing and has its value explained measures one difference. Any other may cover all."""
        found = self._found
        if found.doubt:
            return
        heard = [one for each in turns.values() for one in reversed(each)]
        figure = found.ceiling[0] if found.ceiling else math.nan
        sure = seen or [one for one in heard if reproduces(figure, one)]
        if sure and not self._may_join():
            found.differences, found.is_certain = seen or sure[:1], True
            return
        found.differences = list({one.key: one for one in (*heard, *sure)}.values())
        found.differences.sort(key=lambda one: not sure or one.key != sure[0].key)
        found.is_certain = bool(sure) or (len(heard) == 1 and not any(one.selected for one in turns))
        # Test code's own `-` is heard whenever it runs. Any other may have run unheard.
        unheard = (one for one, each in turns.items() if not each)
        silent = any(isinstance(one.node, ast.Call) or not self._origins.is_test_file(one.filename) for one in unheard)
        if found.differences and (None in self._bound.subtractions or (silent and len(turns) > 1)):
            found.doubt = _FURTHER_TERM

    def _by_the_source(self) -> Difference | None:
        """For a metric that numpy or a library works out."""
        sides = _sides_of(self._bound.measure, self._frame) if self._bound.measure and self._frame else None
        with unobserved():
            return Difference(self._snapshot(sides[0]), self._snapshot(sides[1])) if sides else None

    def _doubt_of_the_metric(self, error: float) -> str | None:
        scale, measure = self._bound.scale, self._bound.measure
        if not self._found.differences:
            return "the two tensors behind it could not be told" if scale else None
        left, right = self._found.differences[0].values
        worst = norm_of((left - right).nan_to_num(0.0, 0.0, 0.0)).worst
        is_foreign = measure and measure.metric is not None and not self._origins.is_test_file(measure.metric)
        if is_foreign and scale and scale.relative and scale in (DECIBELS, COSINE, ANGLE):
            is_borne_out = scale.relative(error) * norm_of(right).rms <= BORNE_OUT * worst
            return None if is_borne_out else "its metric reports far more than the two tensors differ by"
        return None if worst else "the two values that it subtracts are equal"

    def _others_in_the_test(self, known: list[Difference]) -> list[Difference]:
        """Python's `max` may have joined them under the same bound, and leaves no record."""
        behind = ancestors(v.version for one in known for v in (one.left, one.right) if isinstance(v, Ref))
        ops = (op for op in self._recording.storages.ops if op not in behind and self._is_test_code(op))
        figures = (ref for op in ops for ref in op.outputs if math.prod(ref.size) == 1)
        found = {one.key: one for ref in figures for one in differences_behind(ref, self._is_test_code)}
        taken = {one.key for one in known}
        others = (one for key, one in found.items() if key not in taken and isinstance(one.right, Ref))
        return [one for one in others if one.op not in behind and not one.is_a_product]


def _is_an_array(value: object) -> bool:
    return not isinstance(value, torch.Tensor) and bool(getattr(value, "ndim", 0))


def _lines(node: ast.expr) -> int:
    return (node.end_lineno or node.lineno) - node.lineno


def _sides_of(measure: Measure, frame: FrameType) -> list[Any] | None:
    """Works the sides out again under the record, which then knows where they come from."""
    if not measure.steady:
        return None
    variables = frame.f_globals | frame.f_locals
    try:
        values = [
            eval(compile(ast.Expression(side), frame.f_code.co_filename, "eval"), variables) for side in measure.sides
        ]
    except NameError:  # A comprehension's variable is gone.
        return None
    return values if all(map(is_numeric, values)) else None
