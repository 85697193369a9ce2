"""Works out what one call of a check compares: a comparator's operands, or the differences behind a bound."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from tolbot.capture.recorder import operand_tensors
from tolbot.capture.sites.check_names import text_of
from tolbot.capture.sites.expressions import subtraction_operands
from tolbot.capture.sites.locate import Site
from tolbot.capture.stored_values import stored_operand
from tolbot.capture.watcher import Outcome
from tolbot.model.entries import Tolerance
from tolbot.numerics.scales import ANGLE, COSINE
from tolbot.shadow.analysis.bound_differences import (
    Adjustment,
    Difference,
    differences_behind,
    is_a_number,
    metric_without,
)
from tolbot.shadow.analysis.bound_terms import BoundTermFinder, BoundTerms
from tolbot.shadow.tape import imported_values
from tolbot.shadow.tape.ops import Kind, Op, Ref
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.shadow.tape.storages import is_plain
from tolbot.tensors.chunks import digest
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.ratio import quotient


@dataclass
class CheckCall:
    """One call of a check, with its values as they were at that moment."""

    site: Site
    passed: bool
    tolerance: Tolerance
    # The comparator's own operands. For a bound, these are its error metric and zero.
    direct_operands: Difference
    # For a check that sets no limit on each element: how many times its limit the error is.
    overshoot: float | None = None
    terms: BoundTerms = field(default_factory=BoundTerms)
    # The operand of `compared` that the test's source shows to be typed in or loaded from a file: 0 or 1.
    stored_side: int | None = None

    @property
    def differences(self) -> list[Difference]:
        return self.terms.differences

    @property
    def compared(self) -> Difference:
        """Returns the likeliest difference behind a bound, or else the comparator's own operands."""
        return self.differences[0] if self.differences else self.direct_operands

    @property
    def is_of_two_numbers(self) -> bool:
        return not self.differences[1:] and all(map(is_a_number, (self.compared.left, self.compared.right)))


def merge_calls(calls: Sequence[CheckCall]) -> CheckCall:
    """Merges the calls of a loop that compares two numbers at a time into one call on vectors."""
    failing = next(call for call in calls if not call.passed)
    compared = [call.compared for call in calls]
    alike = all(len(difference.adjustments) == len(compared[0].adjustments) for difference in compared)
    adjustments = [
        Adjustment(steps[0].divides, [step.by for step in steps])
        for steps in zip(*(difference.adjustments for difference in compared if alike), strict=True)
    ]
    whole = Difference([d.left for d in compared], [d.right for d in compared], tuple(adjustments))  # type: ignore[misc]
    upper_bounds = [call.terms.upper_bound for call in calls if call.terms.upper_bound]
    if not failing.differences or len(upper_bounds) < len(calls):
        return replace(failing, direct_operands=whole, terms=BoundTerms())
    upper_bound = max(metric for metric, _ in upper_bounds), torch.cat([limit.reshape(1) for _, limit in upper_bounds])
    caveat = next(filter(None, (call.terms.caveat for call in calls)), None)
    return replace(failing, terms=replace(failing.terms, differences=[whole], upper_bound=upper_bound, caveat=caveat))


class CallReader:
    """Builds a `CheckCall` from a check's outcome, at the moment of the call."""

    def __init__(self, recording: TapeRecorder, outcome: Outcome, passed: bool) -> None:
        self._recording, self._outcome, self._passed = recording, outcome, passed
        self._bound, self._origins = outcome.comparison.bound, outcome.site.code_kinds

    def read(self, unshadowed: Sequence[torch.Tensor] | None) -> CheckCall:
        """Returns the call. `unshadowed` holds the operands of a run without the shadow, if their bits differ."""
        with unobserved():
            values = operand_tensors(self._outcome.comparison)
            if values is None:
                raise TypeError("the operands hold no values")
            left, right = (self._operand(index, values[index], unshadowed) for index in (0, 1))
            site, tolerance = self._outcome.site, self._outcome.resolution.tolerance
            call = CheckCall(site, self._passed, tolerance, Difference(left, right), self._overshoot(values))
            if not unshadowed and not self._bound:
                self._read_as_bound(call, values)
            error = float(values[0].max()) if self._bound else 0.0
        if not unshadowed and self._bound:
            call.terms = BoundTermFinder(self._recording, self._outcome, self._passed).find(error)
        # The source speaks of a bound's difference, or else of the comparator's own operands.
        if (stored := stored_operand(self._outcome)) and bool(call.differences) == bool(self._bound):
            call.stored_side = stored.side
        return call

    def _operand(
        self, index: int, values: torch.Tensor, unshadowed: Sequence[torch.Tensor] | None
    ) -> imported_values.Value:
        comparison, storages = self._outcome.comparison, self._recording.storages
        if unshadowed and digest(unshadowed[index]) != digest(values):
            return storages.add_source(unshadowed[index], Kind.OPAQUE, "a kernel that runs differently when recorded")
        operand = (comparison.actual, comparison.expected)[index]
        return (
            values.clone() if isinstance(operand, torch.Tensor) and not is_plain(operand) else self._snapshot(operand)
        )

    def _snapshot(self, operand: object) -> imported_values.Value:
        return imported_values.snapshot(self._recording.storages, self._recording.exported, operand)

    def _overshoot(self, values: Sequence[torch.Tensor]) -> float | None:
        """Returns how many times its limit the error is, for a bound or the ratio rule. None for other checks."""
        ratio, tolerance = self._outcome.comparison.ratio, self._outcome.resolution.tolerance
        if not ratio and not self._bound:
            return None
        if ratio:
            times = quotient(ratio.needed, tolerance.multiplier or 0.0)
        else:
            metric, size = (value.cpu().double() for value in values)
            times = float(((metric - size) / (tolerance.atol + tolerance.rtol * size)).nan_to_num(0.0).max())
        # A cosine falls with the square of the difference.
        return times**0.5 if self._bound and self._bound.scale in (COSINE, ANGLE) else times

    def _is_test_code(self, op: Op) -> bool:
        return op.code is not None and self._origins.is_test_file(op.code.co_filename)

    def _read_as_bound(self, call: CheckCall, values: Sequence[torch.Tensor]) -> None:
        """Treats a failing `assert_close(a - b, zeros)` as a bound on the difference of `a` and `b`."""
        for metric, size, zero in zip(
            (call.direct_operands.left, call.direct_operands.right), values, values[::-1], strict=True
        ):
            if not call.passed and isinstance(metric, Ref) and call.tolerance.multiplier is None and not zero.any():
                found = differences_behind(metric, self._is_test_code, signed=True)
                if found and not metric_without(metric, found).nan_to_num().any():
                    worst, atol = float(size.abs().max()), call.tolerance.atol
                    call.terms = BoundTerms(found, len(found) == 1, (worst, torch.tensor(atol)))
                    call.overshoot = quotient(worst, atol)
                    call.site = replace(
                        call.site, operands=_operands_in(call.site.sides[metric is call.direct_operands.right])
                    )


def _operands_in(text: str) -> tuple[str, str]:
    with suppress(SyntaxError):  # A long text has been shortened, and may not parse.
        if sides := subtraction_operands(ast.parse(text, mode="eval").body):
            return text_of(sides[0]), text_of(sides[1])
    return "the first operand", "the second operand"
