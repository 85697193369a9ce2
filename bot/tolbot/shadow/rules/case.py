"""The input of every rule: one failing comparison, with its measurements."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import NamedTuple

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import SIGNIFICANT_SHARE
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import ErrorNorm, norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.opaque import OpaqueMeasurement, measure_opaque
from tolbot.shadow.analysis.stability import Stability
from tolbot.shadow.analysis.stored import StoredSide
from tolbot.shadow.tape.kernels.gather import Gather
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.shadow.tape.recorder import TapeRecorder


class OpaqueSide(NamedTuple):
    """A side that came from an opaque kernel, and that kernel's dtype. Not for a much wider reference."""

    side: int
    dtype: torch.dtype


@dataclass
class Case:
    """One failing comparison. A side is named by its index, 0 or 1."""

    evidence: Evidence
    op_names: OpNames
    recording: TapeRecorder
    # The test function, and the helpers between it and the comparator.
    test_code: Collection[CodeType]
    # The index of the side that messages call the reference.
    reference: int
    # The error as a multiple of the check's limit. Only for a check that sets no limit on each element.
    overshoot: float | None = None
    opaque: OpaqueSide | None = None
    # Both sides have a float64 result, and those results disagree.
    differs_in_float64: bool = False
    stored: StoredSide | None = None

    @property
    def float64_sides(self) -> list[int]:
        """Returns the indices of the sides that have a float64 result."""
        return [index for index in (0, 1) if not self.opaque or index != self.opaque.side]

    @cached_property
    def failure(self) -> ErrorNorm:
        """Returns the norm of the difference between the two operands, as the test saw them."""
        return norm_of(self.evidence.minus(*self.evidence.real))

    @cached_property
    def stability(self) -> list[Stability]:
        return [Stability(self.evidence, index, self.test_code) for index in (0, 1)]

    @cached_property
    def contributing_sides(self) -> list[int]:
        """Returns the sides whose error against float64 is a notable share of the failure, largest error first."""
        evidence = self.evidence
        in_float64 = (index for index in (0, 1) if not evidence.opaque(index) and evidence.sides[index].ref.inexact)
        errors = {index: norm_of(evidence.errors[index]) for index in in_float64}
        large = (index for index, error in errors.items() if not error.within(self.failure.scaled(SIGNIFICANT_SHARE)))
        return sorted(large, key=errors.__getitem__, reverse=True)

    @cached_property
    def opaque_error(self) -> OpaqueMeasurement:
        """Measures the opaque side against the other side's float64 result."""
        assert self.opaque
        return measure_opaque(self.evidence, *self.opaque, self.evidence.sides[1 - self.opaque.side].working_dtype)

    def text(self, index: int) -> str:
        """Returns an operand's source text, in backticks."""
        return self.evidence.sides[index].text

    def describe_source(self, index: int) -> str:
        """Says where a side with no float64 result comes from, in words that follow the operand's name."""
        opaque_ops = self.evidence.opaque(index)
        return (
            f"comes from {self.op_names.describe(opaque_ops[0])}"
            if opaque_ops
            else "has no recorded PyTorch operator behind it"
        )

    def blame(self, op: Op | None, reason: Reason, message: str) -> Verdict:
        """Returns a verdict for `reason` that points at `op` and its source line."""
        return self.op_names.blame(because(reason, message), op)


def has_float64_side(evidence: Evidence) -> bool:
    """Returns whether at least one side is computed by operators that can all run in float64."""
    computed = (
        any(evidence.kind(op) is Kind.COMPUTED and not isinstance(op.kernel, Gather) for op in side.ops)
        for side in evidence.sides
    )
    return any(is_computed and not evidence.opaque(index) for index, is_computed in enumerate(computed))
