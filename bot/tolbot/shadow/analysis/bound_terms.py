"""Finds the differences behind one call of a bound, and says where that list may be incomplete.

The tape shows what torch subtracted. The source shows which of numpy's and Python's subtractions may count, and the
metric's value shows which execution of them it came from.
"""

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from tolbot.capture.sites.differences import Subtraction
from tolbot.capture.sites.expressions import may_combine_errors
from tolbot.capture.sites.metric_operands import MetricOperands
from tolbot.capture.sites.syntax import position_of
from tolbot.capture.watcher import Outcome
from tolbot.numerics.scales import ANGLE, COSINE, DECIBELS
from tolbot.numerics.thresholds import MAX_METRIC_OVERSTATEMENT
from tolbot.shadow.analysis.bound_differences import (
    Adjustment,
    Difference,
    differences_behind,
    is_a_number,
    metric_without,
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
class BoundTerms:
    """The differences that were found behind one call of a bound."""

    # The differences that the metric may measure, the likeliest first, and whether it certainly measures the first.
    differences: list[Difference] = field(default_factory=list)
    is_certain: bool = False
    # For an upper bound: the metric's value and the limit, in the test's own unit.
    upper_bound: tuple[float, torch.Tensor] | None = None
    # Why the metric may include more than those differences.
    caveat: str | None = None


class BoundTermFinder:
    """Finds the `BoundTerms` of one call of a bound."""

    def __init__(self, recording: TapeRecorder, outcome: Outcome, passed: bool) -> None:
        comparison = outcome.comparison
        assert comparison.bound and comparison.claim and comparison.metric_and_limit
        self._recording, self._origins, self._passed = recording, outcome.site.code_kinds, passed
        self._bound, self._claim, self._frame = comparison.bound, comparison.claim, comparison.frame
        self._metric, self._limit = comparison.metric_and_limit
        self._is_lower_bound = bool(self._bound.scale and self._bound.scale.to_lower_bound)
        self._found = BoundTerms()

    def find(self, error: float) -> BoundTerms:
        """Returns the terms. A call that passes needs only its latest difference.

        `error` is the metric's value as the check stores it.
        """
        found = self._found
        with unobserved():
            if not self._is_lower_bound:
                found.upper_bound = float(values_in(self._metric).max()), values_in(self._limit)
            executions = {sub: self._executions(sub) for sub in self._bound.subtractions if sub}
            if self._claim.is_tally:
                return BoundTerms()
            taped = self._on_the_tape()
            if self._passed:
                found.differences = taped or [latest for each in executions.values() for latest in each[-1:]]
                return found
            self._choose(taped, executions)
        if not found.differences and not found.caveat and (sides := self._from_source()):
            found.differences, found.is_certain = [sides], True
        with unobserved():
            found.caveat = found.caveat or self._metric_caveat(error)
            is_read_whole = self._bound.subtractions and all(self._bound.subtractions) and not self._may_combine()
            if found.differences and not is_read_whole:
                found.differences += self._others_in_the_test(found.differences)
        return found

    def _may_combine(self) -> bool:
        """Returns whether the metric may combine several differences."""
        return may_combine_errors(self._claim.metric) or len(self._bound.subtractions) > 1

    def _is_test_code(self, op: Op) -> bool:
        return op.code is not None and self._origins.is_test_file(op.code.co_filename)

    def _snapshot(self, operand: object) -> imported_values.Value:
        return imported_values.snapshot(self._recording.storages, self._recording.exported, operand)

    def _on_the_tape(self) -> list[Difference]:
        """Returns the taped differences behind the metric, unless the bound would fail without them too."""
        is_readable = not isinstance(self._metric, torch.Tensor) or is_plain(self._metric)
        value = self._snapshot(self._metric) if is_readable and not _is_an_array(self._metric) else None
        metric = self._recording.numbers.get(value) if isinstance(value, float) else value
        taped = differences_behind(metric, self._is_test_code) if isinstance(metric, Ref) else []
        if isinstance(metric, Ref) and taped and not self._passed:
            rest, limits = metric_without(metric, taped), values_in(self._limit)
            if bool((rest < limits if self._is_lower_bound else rest > limits).any()):
                self._found.caveat = _FURTHER_TERM
                return []
        return taped

    def _executions(self, subtraction: Subtraction) -> list[Difference]:
        """Returns a difference for each execution of a subtraction, in order.

        If the subtraction is in the inequality itself, only this call's executions count.
        """
        log, node, file = self._recording.subtractions, subtraction.node, subtraction.filename
        batches = log.batches((file, position_of(node)))
        steps = [(isinstance(s.op, ast.Div), log.batches((file, position_of(s)))) for s in subtraction.adjustments]
        is_inline = any(part is node for part in ast.walk(self._claim.node))
        executions = []
        for back in range(min(len(batches), 1) if is_inline or self._passed else len(batches), 0, -1):
            pairs, place = batches[-back], (file, node.lineno)
            aligned = ((divides, own[-back]) for divides, own in steps if len(own) >= back)
            terms = [(divides, [by for _, by in own]) for divides, own in aligned if len(own) == len(pairs)]
            if len(pairs) > 1 and all(is_a_number(value) for pair in pairs for value in pair):
                lefts, rights = map(list, zip(*pairs, strict=True))
                executions.append(Difference(lefts, rights, tuple(Adjustment(*term) for term in terms), place=place))
                continue
            for position, pair in enumerate(pairs):
                executions.append(Difference(*pair, tuple(Adjustment(d, by[position]) for d, by in terms), place=place))
        return executions if executions or self._passed else list(self._operators_at(subtraction))

    def _operators_at(self, subtraction: Subtraction) -> Iterator[Difference]:
        """Yields torch's subtractions on these lines.

        Library code and calls are not rewritten to log their subtractions, so only torch's operators show there.
        """
        node = subtraction.node
        for op in self._recording.storages.ops:
            if op.code and op.code.co_filename == subtraction.filename and 0 <= op.line - node.lineno <= _lines(node):
                subtracts = op.name in ("sub", "dist", "mse_loss") and len(op.inputs) == 2 and not op.written
                yield from [Difference(op.inputs[0], op.inputs[1], op=op)] if subtracts else ()

    def _choose(self, taped: list[Difference], executions: dict[Subtraction, list[Difference]]) -> None:
        """Chooses among the differences found.

        A metric measures just one if it combines nothing and that one reproduces its value. Any other may cover them
        all.
        """
        found = self._found
        if found.caveat:
            return
        logged = [difference for each in executions.values() for difference in reversed(each)]
        metric = found.upper_bound[0] if found.upper_bound else math.nan
        sure = taped or [difference for difference in logged if reproduces(metric, difference)]
        if sure and not self._may_combine():
            found.differences, found.is_certain = taped or sure[:1], True
            return
        found.differences = list({difference.key: difference for difference in (*logged, *sure)}.values())
        found.differences.sort(key=lambda difference: not sure or difference.key != sure[0].key)
        found.is_certain = bool(sure) or (len(logged) == 1 and not any(sub.selected for sub in executions))
        # A `-` in test code is logged whenever it runs. Any other subtraction may have run without being logged.
        unlogged = (sub for sub, each in executions.items() if not each)
        silent = any(isinstance(sub.node, ast.Call) or not self._origins.is_test_file(sub.filename) for sub in unlogged)
        if found.differences and (None in self._bound.subtractions or (silent and len(executions) > 1)):
            found.caveat = _FURTHER_TERM

    def _from_source(self) -> Difference | None:
        """Returns the operands that the source names, for a metric that numpy or a library computes."""
        sides = (
            _sides_of(self._bound.metric_operands, self._frame) if self._bound.metric_operands and self._frame else None
        )
        with unobserved():
            return Difference(self._snapshot(sides[0]), self._snapshot(sides[1])) if sides else None

    def _metric_caveat(self, error: float) -> str | None:
        """Returns why the differences found may not account for the metric, or None if they do."""
        scale, measure = self._bound.scale, self._bound.metric_operands
        if not self._found.differences:
            return "the two tensors behind it could not be identified" if scale else None
        left, right = self._found.differences[0].values
        worst = norm_of((left - right).nan_to_num(0.0, 0.0, 0.0)).worst
        is_foreign = measure and measure.metric_file is not None and not self._origins.is_test_file(measure.metric_file)
        if is_foreign and scale and scale.relative and scale in (DECIBELS, COSINE, ANGLE):
            is_plausible = scale.relative(error) * norm_of(right).rms <= MAX_METRIC_OVERSTATEMENT * worst
            return None if is_plausible else "its metric reports far more than the two tensors differ by"
        return None if worst else "the two values that it subtracts are equal"

    def _others_in_the_test(self, known: list[Difference]) -> list[Difference]:
        """Returns the test's other reduced differences. Python's `max` may have combined them, unseen by the tape."""
        behind = ancestors(
            v.version for difference in known for v in (difference.left, difference.right) if isinstance(v, Ref)
        )
        ops = (op for op in self._recording.storages.ops if op not in behind and self._is_test_code(op))
        metrics = (ref for op in ops for ref in op.outputs if math.prod(ref.size) == 1)
        found = {
            difference.key: difference for ref in metrics for difference in differences_behind(ref, self._is_test_code)
        }
        taken = {difference.key for difference in known}
        others = (
            difference for key, difference in found.items() if key not in taken and isinstance(difference.right, Ref)
        )
        return [difference for difference in others if difference.op not in behind and not difference.is_similarity]


def _is_an_array(value: object) -> bool:
    return not isinstance(value, torch.Tensor) and bool(getattr(value, "ndim", 0))


def _lines(node: ast.expr) -> int:
    return (node.end_lineno or node.lineno) - node.lineno


def _sides_of(measure: MetricOperands, frame: FrameType) -> list[Any] | None:
    """Evaluates the operands' expressions again while recording, so that the tape shows where they come from."""
    if not measure.can_reevaluate:
        return None
    variables = frame.f_globals | frame.f_locals
    try:
        values = [
            eval(compile(ast.Expression(side), frame.f_code.co_filename, "eval"), variables) for side in measure.sides
        ]
    except NameError:  # A comprehension's variable is gone.
        return None
    return values if all(map(is_numeric, values)) else None
