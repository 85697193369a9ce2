"""One failing comparison, as the rules see it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import NamedTuple

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import MATTERS
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import ErrorNorm, norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.opaque import OpaqueError, measure_opaque
from tolbot.shadow.analysis.stability import Stability
from tolbot.shadow.tape.kernels.gather import Gather
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.shadow.tape.recorder import TapeRecorder


class OpaqueSide(NamedTuple):
    """The side that an opaque kernel of the precision in use made."""

    side: int
    dtype: torch.dtype


@dataclass
class Case:
    evidence: Evidence
    naming: OpNames
    recording: TapeRecorder
    # The test function, and the helpers between it and the comparator.
    test_code: Collection[CodeType]
    # The side that messages call so.
    reference: int
    # For a check that sets no limit on each element: how many times its limit the error is.
    overshoot: float | None = None
    opaque: OpaqueSide | None = None
    # Both sides have a twin, and the twins don't agree.
    apart: bool = False

    @property
    def followed(self) -> list[int]:
        """The sides that have a twin."""
        return [index for index in (0, 1) if not self.opaque or index != self.opaque.side]

    @cached_property
    def failure(self) -> ErrorNorm:
        return norm_of(self.evidence.minus(*self.evidence.real))

    @cached_property
    def stability(self) -> list[Stability]:
        return [Stability(self.evidence, index, self.test_code) for index in (0, 1)]

    @cached_property
    def at_issue(self) -> list[int]:
        """The sides that have a twin and make a real part of the failure, the one that errs most first."""
        evidence = self.evidence
        followed = (index for index in (0, 1) if not evidence.opaque(index) and evidence.sides[index].ref.inexact)
        errors = {index: norm_of(evidence.errors[index]) for index in followed}
        large = (index for index, error in errors.items() if not error.within(self.failure.scaled(MATTERS)))
        return sorted(large, key=errors.__getitem__, reverse=True)

    @cached_property
    def opaque_error(self) -> OpaqueError:
        assert self.opaque
        return measure_opaque(self.evidence, *self.opaque, self.evidence.sides[1 - self.opaque.side].working_dtype)

    def text(self, index: int) -> str:
        return self.evidence.sides[index].text

    def source(self, index: int) -> str:
        unseen = self.evidence.opaque(index)
        return f"comes from {self.naming.place(unseen[0])}" if unseen else "is plain data"

    def blame(self, op: Op | None, reason: Reason, found: str) -> Verdict:
        return self.naming.blame(because(reason, found), op)


def follows_a_side(evidence: Evidence) -> bool:
    computed = (
        any(evidence.kind(op) is Kind.COMPUTED and not isinstance(op.kernel, Gather) for op in side.ops)
        for side in evidence.sides
    )
    return any(is_computed and not evidence.opaque(index) for index, is_computed in enumerate(computed))
