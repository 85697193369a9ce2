"""Decides where a comparison's input data ends and its two sides begin, and builds the `Case` for the rules."""

from collections.abc import Collection, Iterator
from itertools import permutations
from types import CodeType
from typing import NamedTuple

from tolbot.model.entries import Tolerance
from tolbot.numerics.thresholds import EXCESS_ERROR_LIMITS
from tolbot.shadow.analysis import operands
from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.opaque import kernel_dtype, serves_as_float64
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.quantizers import Quantizer, quantizers, unquantized
from tolbot.shadow.analysis.stored import StoredSide, measure_stored, printing_error, stored_sources
from tolbot.shadow.rules import float64_agreement
from tolbot.shadow.rules.case import Case, OpaqueSide, has_float64_side
from tolbot.shadow.tape.ops import Kind, Op, ancestors
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.tensors.dtypes import bits


class Question(NamedTuple):
    """What is to be diagnosed: two sides, and the difference that the check allows between them."""

    sides: list[Side]
    # The test function, and the helpers between it and the comparator.
    test_code: Collection[CodeType]
    tolerance: Tolerance
    # The error as a multiple of the check's limit. Only for a check that sets no limit on each element.
    overshoot: float | None
    # The side that the test's source shows to be typed in or loaded from a file.
    stored_side: int | None
    # Operators whose real results count as input data in any case, such as the choice of an earlier token.
    given: Collection[Op] = ()
    # Leave out every mask value, even one that fails the check.
    without_masks: bool = False


class InputBoundary:
    """The search for the operators that only made a comparison's inputs. The float64 runs start after them."""

    def __init__(
        self, recording: TapeRecorder, checker: OpChecker, question: Question, op_names: OpNames, deadline: float
    ) -> None:
        self._recording, self._checker, self._question, self._sides = recording, checker, question, question.sides
        self._op_names, self._deadline = op_names, deadline
        # Arrays from numpy that count as input data, and not as opaque results.
        self._adopted: list[Op] = []
        self._stored: StoredSide | None = None

    def case(self) -> Case:
        """Returns the case for the first choice of inputs under which the sides agree, or else for the likeliest."""
        self._find_stored_side()
        evidence = self._evidence(operands.shared_inputs(*self._sides))
        if not has_float64_side(evidence):
            evidence = self._with_numpy_inputs(evidence)
        if not has_float64_side(evidence):
            return self._case(evidence)
        for index in (0, 1):
            if opaque_ops := evidence.opaque(index):
                other, dtype = self._sides[1 - index], kernel_dtype(opaque_ops, self._sides[index].working_dtype)
                given = operands.likely_inputs(self._recording, other, min(dtype, other.working_dtype, key=bits))
                evidence = self._evidence({*evidence.inputs, *given})
                if not serves_as_float64(dtype, other):
                    return self._case(evidence, OpaqueSide(index, dtype))
        agreeing = next(filter(float64_agreement.agree, self._alternatives(evidence)), None)
        if not agreeing and (as_a_run := self._as_a_rounded_run(evidence)):
            return as_a_run
        side_quantizers = [quantizers(ops) for ops in evidence.ops]
        # Where both sides quantize, they must do so alike. Rounding may still tip a value to the next level.
        if (agreeing if all(side_quantizers) else any(side_quantizers) and not agreeing) and (
            without_quantizers := self._unquantized(agreeing or evidence, side_quantizers)
        ):
            return self._case(
                without_quantizers, differs=not agreeing and not float64_agreement.agree(without_quantizers)
            )
        return self._case(agreeing or evidence, differs=agreeing is None)

    def _find_stored_side(self) -> None:
        """Notes the side that holds stored values, if the other one computes. Loaded arrays then count as data."""
        for index in (0, 1):
            sources = stored_sources(self._sides, index, self._question.stored_side)
            if sources and any(op.is_arithmetic for op in self._sides[1 - index].ops):
                self._stored = StoredSide(index, in_source=index == self._question.stored_side)
                self._adopted = [op for op in sources if op.kind is Kind.OPAQUE]

    def _as_a_rounded_run(self, evidence: Evidence) -> Case | None:
        """Returns the case for stored values that are about as far from float64 as a run of the same code would be."""
        if not self._stored or any(map(evidence.opaque, (0, 1))):
            return None
        index = self._stored.side
        side, other = self._sides[index], self._sides[1 - index]
        if (printing := printing_error(side, other.working_dtype)) is None:
            return None
        # That run started from the same rounded inputs and weights.
        evidence = self._evidence({*evidence.inputs, *operands.first_downcasts(other)})
        measured = measure_stored(evidence, index, printing)
        if not norm_of(measured.error).within(measured.expected_error.scaled(*EXCESS_ERROR_LIMITS)):
            return None
        self._stored = self._stored._replace(measured=measured)
        return self._case(evidence)

    def _unquantized(self, evidence: Evidence, side_quantizers: list[list[Quantizer]]) -> Evidence | None:
        """Returns evidence in which each quantizer counts as rounding, or None if one can't be treated so."""
        pairs = zip(self._sides, side_quantizers, strict=True)
        sides = list(filter(None, (unquantized(side, own, self._checker) if own else side for side, own in pairs)))
        return self._evidence(set(evidence.inputs), sides) if len(sides) == 2 else None

    def _with_numpy_inputs(self, evidence: Evidence) -> Evidence:
        """Returns evidence in which one side's numpy arrays count as input data, if they can.

        Where both sides compute on arrays, the one with more arithmetic is the likelier to start from the inputs.
        """
        for index in sorted((0, 1), key=lambda index: -sum(op.is_arithmetic for op in evidence.ops[index])):
            if operands.are_numpy_inputs(self._sides[index], evidence.opaque(index)):
                self._adopted = [*self._adopted, *evidence.opaque(index)]
                return self._evidence(set(evidence.inputs))
        return evidence

    def _alternatives(self, evidence: Evidence) -> Iterator[Evidence]:
        """Yields evidence for each plausible choice of input data, the likeliest first."""
        yield evidence
        # A property such as `q @ r == a` holds for the exact values of what the sides share, not the rounded ones.
        recomputed = self._evidence({op for op in evidence.inputs if not self._is_computed(op)})
        if len(recomputed.inputs) < len(evidence.inputs):
            yield recomputed
        # What one side exported to numpy or Python is input data for the other as well.
        exported = ancestors(ref.version for ref in (*self._recording.exported.refs, *self._recording.numbers.values()))
        casts = {op for ops in evidence.ops for op in ops if op in exported and op.traits.casts}
        if given := {op for op in casts if not any(o.is_arithmetic for o in ancestors(op.reads, evidence.inputs))}:
            yield self._evidence({*evidence.inputs, *given})
        # A golden value may have been made from inputs that were already cast down.
        for side, golden in permutations(self._sides):
            if all(evidence.kind(op) is Kind.DATA or op.traits.moves for op in golden.ops):
                casts = operands.likely_inputs(self._recording, side, side.working_dtype)
                if own := {op for op in casts if op.code in self._question.test_code}:
                    yield self._evidence({*evidence.inputs, *own})

    def _is_computed(self, op: Op) -> bool:
        return op.kind is Kind.COMPUTED and self._checker.check(op).runs

    def _evidence(self, inputs: set[Op], sides: list[Side] | None = None) -> Evidence:
        question = self._question
        return Evidence(
            sides or self._sides,
            question.tolerance,
            inputs.union(question.given),
            self._checker,
            self._deadline,
            self._adopted,
            without_masks=question.without_masks,
        )

    def _case(self, evidence: Evidence, opaque: OpaqueSide | None = None, differs: bool = False) -> Case:
        sides, test_code, _, overshoot, *_ = self._question
        stored = self._stored
        reference = stored.side if stored else sides.index(operands.reference_of(sides))
        return Case(evidence, self._op_names, self._recording, test_code, reference, overshoot, opaque, differs, stored)
