"""Decides which of the operators behind a comparison only made its inputs, and so what the rules are asked."""

from collections.abc import Collection, Iterator
from itertools import permutations
from types import CodeType
from typing import NamedTuple

from tolbot.model.entries import Tolerance
from tolbot.shadow.analysis import operands
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.opaque import is_own_twin, kernel_dtype
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.quantizers import Quantizer, quantizers, unquantized
from tolbot.shadow.rules import float64_agreement
from tolbot.shadow.rules.case import Case, OpaqueSide, follows_a_side
from tolbot.shadow.tape.ops import Kind, Op, ancestors
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.tensors.dtypes import bits


class Question(NamedTuple):
    """Two sides, and what the check allows between them."""

    sides: list[Side]
    # The test function, and the helpers between it and the comparator.
    test_code: Collection[CodeType]
    tolerance: Tolerance
    # For a check that sets no limit on each element: how many times its limit the error is.
    overshoot: float | None


class InputBoundary:
    def __init__(
        self, recording: TapeRecorder, vetter: OpChecker, question: Question, naming: OpNames, deadline: float
    ) -> None:
        self._recording, self._vetter, self._question, self._sides = recording, vetter, question, question.sides
        self._naming, self._deadline = naming, deadline
        self._adopted: list[Op] = []

    def case(self) -> Case:
        evidence = self._evidence(operands.shared_inputs(*self._sides))
        if not follows_a_side(evidence):
            evidence = self._with_numpy_inputs(evidence)
        if not follows_a_side(evidence):
            return self._case(evidence)
        for index in (0, 1):
            if unseen := evidence.opaque(index):
                other, dtype = self._sides[1 - index], kernel_dtype(unseen, self._sides[index].working_dtype)
                given = operands.likely_inputs(self._recording, other, min(dtype, other.working_dtype, key=bits))
                evidence = self._evidence({*evidence.inputs, *given})
                if not is_own_twin(dtype, other):
                    return self._case(evidence, OpaqueSide(index, dtype))
        agreeing = next(filter(float64_agreement.agree, self._readings(evidence)), None)
        found = [quantizers(ops) for ops in evidence.ops]
        # Where both sides quantize, they must do so alike. Rounding may still tip a value over to the next code.
        if (agreeing if all(found) else any(found) and not agreeing) and (
            loose := self._unquantized(agreeing or evidence, found)
        ):
            return self._case(loose, apart=not agreeing and not float64_agreement.agree(loose))
        return self._case(agreeing or evidence, apart=agreeing is None)

    def _unquantized(self, evidence: Evidence, found: list[list[Quantizer]]) -> Evidence | None:
        pairs = zip(self._sides, found, strict=True)
        sides = list(filter(None, (unquantized(side, own, self._vetter) if own else side for side, own in pairs)))
        return self._evidence(set(evidence.inputs), sides) if len(sides) == 2 else None

    def _with_numpy_inputs(self, evidence: Evidence) -> Evidence:
        """Where both sides compute on arrays, the one that does more is the likelier to start from the inputs."""
        for index in sorted((0, 1), key=lambda index: -sum(op.is_arithmetic for op in evidence.ops[index])):
            if operands.are_numpy_inputs(self._sides[index], evidence.opaque(index)):
                self._adopted = evidence.opaque(index)
                return self._evidence(set(evidence.inputs))
        return evidence

    def _readings(self, evidence: Evidence) -> Iterator[Evidence]:
        """The same check with other choices of what is input data, the likeliest first."""
        yield evidence
        # A property such as `q @ r == a` holds for the exact values of what the sides share, not the rounded ones.
        again = self._evidence({op for op in evidence.inputs if not self._is_computed(op)})
        if len(again.inputs) < len(evidence.inputs):
            yield again
        # What one side took out as Python numbers is input data for the other as well.
        taken = ancestors(ref.version for ref in (*self._recording.exits.refs, *self._recording.numbers.values()))
        casts = {op for ops in evidence.ops for op in ops if op in taken and op.traits.casts}
        if given := {op for op in casts if not any(o.is_arithmetic for o in ancestors(op.reads, evidence.inputs))}:
            yield self._evidence({*evidence.inputs, *given})
        # A golden value may have been made from inputs that were already cast down.
        for side, golden in permutations(self._sides):
            if all(evidence.kind(op) is Kind.DATA or op.traits.moves for op in golden.ops):
                casts = operands.likely_inputs(self._recording, side, side.working_dtype)
                if own := {op for op in casts if op.code in self._question.test_code}:
                    yield self._evidence({*evidence.inputs, *own})

    def _is_computed(self, op: Op) -> bool:
        return op.kind is Kind.COMPUTED and self._vetter.check(op).runs

    def _evidence(self, inputs: set[Op], sides: list[Side] | None = None) -> Evidence:
        tolerance = self._question.tolerance
        return Evidence(sides or self._sides, tolerance, inputs, self._vetter, self._deadline, self._adopted)

    def _case(self, evidence: Evidence, opaque: OpaqueSide | None = None, apart: bool = False) -> Case:
        sides, test_code, _, overshoot = self._question
        reference = sides.index(operands.reference_of(sides))
        return Case(evidence, self._naming, self._recording, test_code, reference, overshoot, opaque, apart)
