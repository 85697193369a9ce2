"""Works out what one call of a check compares: a comparator's operands, or the differences behind a bound."""

import ast
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch

from tolbot.capture.hooks.deciding import is_numeric
from tolbot.capture.recorder import values_of
from tolbot.capture.sites.check_names import text_of
from tolbot.capture.sites.differences import Subtraction
from tolbot.capture.sites.expressions import may_join_several, subtracted
from tolbot.capture.sites.locate import Site
from tolbot.capture.sites.measures import Measure
from tolbot.capture.sites.syntax import position_of
from tolbot.capture.watcher import Outcome
from tolbot.model.entries import Tolerance
from tolbot.numerics.scales import ANGLE, COSINE, DECIBELS
from tolbot.numerics.thresholds import BORNE_OUT
from tolbot.shadow.replay.allowance import is_the_worst, values_in
from tolbot.shadow.replay.differences import Adjustment, Difference, Operand, differences_behind, figure_without
from tolbot.shadow.replay.sizes import size_of
from tolbot.shadow.tape import reentry
from tolbot.shadow.tape.ops import Kind, Op, Ref, ancestors
from tolbot.shadow.tape.recording import Recording
from tolbot.shadow.tape.storages import is_plain
from tolbot.tensors.chunks import digest
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.ratio import quotient


@dataclass
class Call:
    """One call of a check, with its values as they were at that moment."""

    site: Site
    passed: bool
    tolerance: Tolerance
    # The comparator's own operands. For a bound, these are its figure and zero.
    plain: Difference
    # For a check that sets no limit on each element: how many times its limit the error is.
    overshoot: float | None = None
    # The differences that its figure may measure, the likeliest first, and whether it surely measures that one.
    differences: list[Difference] = field(default_factory=list)
    is_certain: bool = False
    # The figure and the limit of a ceiling, in the test's own unit.
    ceiling: tuple[float, torch.Tensor] | None = None
    # Why the figure may hold more than those differences.
    doubt: str | None = None

    @property
    def compared(self) -> Difference:
        return self.differences[0] if self.differences else self.plain

    @property
    def is_of_two_numbers(self) -> bool:
        return not self.differences[1:] and all(map(_is_a_number, (self.compared.left, self.compared.right)))


def joined(calls: Sequence[Call]) -> Call:
    """Returns one call on vectors, for a loop that compares two numbers at a time."""
    failing = next(call for call in calls if not call.passed)
    each = [call.compared for call in calls]
    alike = all(len(one.adjustments) == len(each[0].adjustments) for one in each)
    adjustments = [
        Adjustment(steps[0].divides, [step.by for step in steps])
        for steps in zip(*(one.adjustments for one in each if alike), strict=True)
    ]
    whole = Difference([one.left for one in each], [one.right for one in each], tuple(adjustments))  # type: ignore[misc]
    ceilings = [call.ceiling for call in calls if call.ceiling]
    if not failing.differences or len(ceilings) < len(calls):
        return replace(failing, plain=whole, differences=[])
    ceiling = max(figure for figure, _ in ceilings), torch.cat([limit.reshape(1) for _, limit in ceilings])
    return replace(failing, differences=[whole], ceiling=ceiling)


def _is_a_number(operand: Operand) -> bool:
    shape = operand.size if isinstance(operand, Ref) else getattr(operand, "shape", ())
    return not isinstance(operand, list) and not shape


class CallReader:
    def __init__(self, recording: Recording, outcome: Outcome, passed: bool) -> None:
        self._recording, self._outcome, self._passed = recording, outcome, passed
        self._bound, self._origins = outcome.comparison.bound, outcome.site.origins

    def read(self, unshadowed: Sequence[torch.Tensor] | None) -> Call:
        """`unshadowed` are the operands of a run without the shadow, if that has other bits."""
        with unobserved():
            values = values_of(self._outcome.comparison)
            if values is None:
                raise TypeError("the operands hold no values")
            left, right = (self._operand(index, values[index], unshadowed) for index in (0, 1))
            site, tolerance = self._outcome.site, self._outcome.resolution.tolerance
            call = Call(site, self._passed, tolerance, Difference(left, right), self._overshoot(values))
            if unshadowed:
                return call
            if not self._bound:
                self._unfold_against_zero(call, values)
                return call
            self._unfold(call)
        if not call.passed:
            self._check_account(call, float(values[0].max()))
        return call

    def _operand(self, index: int, values: torch.Tensor, unshadowed: Sequence[torch.Tensor] | None) -> reentry.Value:
        comparison, storages = self._outcome.comparison, self._recording.storages
        if unshadowed and digest(unshadowed[index]) != digest(values):
            return storages.source(unshadowed[index], Kind.OPAQUE, "a kernel that avoids the shadow")
        operand = (comparison.actual, comparison.expected)[index]
        return (
            values.clone() if isinstance(operand, torch.Tensor) and not is_plain(operand) else self._snapshot(operand)
        )

    def _snapshot(self, operand: object) -> reentry.Value:
        return reentry.snapshot(self._recording.storages, self._recording.exits, operand)

    def _overshoot(self, values: Sequence[torch.Tensor]) -> float | None:
        ratio, tolerance = self._outcome.comparison.ratio, self._outcome.resolution.tolerance
        if not ratio and not self._bound:
            return None
        if ratio:
            times = quotient(ratio.needed, tolerance.multiplier or 0.0)
        else:
            figure, size = (value.cpu().double() for value in values)
            times = float(((figure - size) / (tolerance.atol + tolerance.rtol * size)).nan_to_num(0.0).max())
        # A cosine falls with the square of the difference.
        return times**0.5 if self._bound and self._bound.scale in (COSINE, ANGLE) else times

    def _is_test_code(self, op: Op) -> bool:
        return op.code is not None and self._origins.is_test_file(op.code.co_filename)

    def _unfold_against_zero(self, call: Call, values: Sequence[torch.Tensor]) -> None:
        """`assert_close(a - b, zeros)` is a bound too."""
        for figure, size, zero in zip((call.plain.left, call.plain.right), values, values[::-1], strict=True):
            if not call.passed and isinstance(figure, Ref) and call.tolerance.multiplier is None and not zero.any():
                found = differences_behind(figure, self._is_test_code, signed=True)
                if found and not figure_without(figure, found).nan_to_num().any():
                    call.differences, call.is_certain = found, len(found) == 1
                    call.ceiling = float(size.abs().max()), torch.tensor(call.tolerance.atol)
                    call.overshoot = quotient(call.ceiling[0], call.tolerance.atol)
                    call.site = replace(call.site, operands=_operands_in(call.site.sides[figure is call.plain.right]))

    def _unfold(self, call: Call) -> None:
        """The tape shows what torch subtracted. The source says which of numpy's and Python's subtractions count."""
        bound, claim = self._bound, self._outcome.comparison.claim
        assert bound and claim and self._outcome.comparison.inequality
        figure, limit = self._outcome.comparison.inequality
        heard = [one for subtraction in bound.subtractions if subtraction for one in self._heard(subtraction)]
        if claim.is_tally:
            return
        on_tape = self._on_tape(figure)
        seen = differences_behind(on_tape, self._is_test_code) if on_tape else []
        is_floor = bool(bound.scale and bound.scale.to_floor)
        if not is_floor:
            call.ceiling = float(values_in(figure).max()), values_in(limit)
        if on_tape and seen and not call.passed:
            rest, limits = figure_without(on_tape, seen), values_in(limit)
            if bool((rest < limits if is_floor else rest > limits).any()):
                return
        call.differences = list({one.key: one for one in reversed((*seen, *heard))}.values())[::-1]
        call.is_certain = bool(seen) or len(call.differences) == 1
        if seen:
            call.differences.sort(key=lambda one: one.key != seen[0].key)
        elif call.ceiling and not call.is_certain and not call.passed:
            worst = [one for one in heard if is_the_worst(call.ceiling[0], _operands(one), one.adjustments)]
            call.differences.sort(key=lambda one: one not in worst)
            call.is_certain = bool(worst)
        if not seen and None in bound.subtractions:
            call.doubt = "it has a further term, which could not be followed"

    def _on_tape(self, figure: Any) -> Ref | None:
        value = self._snapshot(figure) if not isinstance(figure, torch.Tensor) or is_plain(figure) else None
        if isinstance(value, float):
            return self._recording.numbers.get(value)
        return value if isinstance(value, Ref) else None

    def _heard(self, subtraction: Subtraction) -> Iterator[Difference]:
        """Yields each time that it ran. Library code is not rewritten, so there only torch's operators show."""
        node, file = subtraction.node, subtraction.filename
        pairs = self._recording.subtractions.take((file, position_of(node)))
        steps = [
            (isinstance(step.op, ast.Div), [by for _, by in taken])
            for step in subtraction.adjustments
            if len(taken := self._recording.subtractions.take((file, position_of(step)))) == len(pairs)
        ]
        if len(pairs) > 1 and all(_is_a_number(value) for pair in pairs for value in pair):
            lefts, rights = map(list, zip(*pairs, strict=True))
            yield Difference(lefts, rights, tuple(Adjustment(*step) for step in steps), place=(file, node.lineno))
            return
        for turn, pair in enumerate(pairs):
            adjustments = tuple(Adjustment(divides, by[turn]) for divides, by in steps)
            yield Difference(*pair, adjustments, place=(file, node.lineno))
        for op in () if pairs or self._passed else self._recording.storages.ops:
            if op.code and op.code.co_filename == file and node.lineno <= op.line <= (node.end_lineno or 0):
                subtracts = op.name in ("sub", "dist", "mse_loss") and len(op.inputs) == 2 and not op.written
                yield from [Difference(op.inputs[0], op.inputs[1], op=op)] if subtracts else ()

    def _check_account(self, call: Call, error: float) -> None:
        """Adds what only the source shows, and the differences that Python may have joined under the same bound."""
        bound, claim, frame = self._bound, self._outcome.comparison.claim, self._outcome.comparison.frame
        assert bound and claim
        if not call.differences and bound.measure and frame and (sides := _evaluated(bound.measure, frame)):
            with unobserved():
                call.differences, call.is_certain = [Difference(*map(self._snapshot, sides))], True  # type: ignore[arg-type]
        if not call.differences:
            call.doubt = "the two tensors behind it could not be told" if bound.scale else None
            return
        with unobserved():
            left, right = _operands(call.compared)
            relative = bound.scale.relative if bound.scale in (DECIBELS, COSINE, ANGLE) and bound.scale else None
            metric = bound.measure and bound.measure.metric
            foreign = metric is not None and not self._origins.is_test_file(metric)
            worst = size_of((left - right).nan_to_num(0.0, 0.0, 0.0)).worst
            if relative and foreign and relative(error) * size_of(right).rms > BORNE_OUT * worst:
                call.doubt = "its metric reports far more than the two tensors differ by"
            elif not worst and len(call.differences) == 1:
                call.doubt = "the two values that it subtracts are equal"
            is_read_whole = bound.subtractions and all(bound.subtractions) and not may_join_several(claim.figure)
            if not is_read_whole and not call.is_of_two_numbers:
                call.differences += self._rivals(call.differences)

    def _rivals(self, known: list[Difference]) -> list[Difference]:
        """The test's other differences. Python's `max` may have joined them, and leaves no record."""
        behind = ancestors(v.version for one in known for v in (one.left, one.right) if isinstance(v, Ref))
        ops = (op for op in self._recording.storages.ops if op not in behind and self._is_test_code(op))
        figures = (ref for op in ops for ref in op.outputs if math.prod(ref.size) == 1)
        found = {one.key: one for ref in figures for one in differences_behind(ref, self._is_test_code)}
        taken = {one.key for one in known}
        others = (one for key, one in found.items() if key not in taken and isinstance(one.right, Ref))
        return [one for one in others if one.op not in behind]


def _operands(difference: Difference) -> list[torch.Tensor]:
    return [values_in(difference.left), values_in(difference.right)]


def _operands_in(text: str) -> tuple[str, str]:
    with suppress(SyntaxError):  # A long text is cut short.
        if sides := subtracted(ast.parse(text, mode="eval").body):
            return text_of(sides[0]), text_of(sides[1])
    return "the first operand", "the second operand"


def _evaluated(measure: Measure, frame: FrameType) -> list[Any] | None:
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
