"""What the search for a faulty line needs from a comparison, kept until the test has ended."""

from collections.abc import Collection
from types import CodeType
from typing import NamedTuple

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import SIDE_ERROR_LIMITS
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.same_model import run_same_model
from tolbot.shadow.rules.case import Case
from tolbot.shadow.tape.ops import Op

# In these, the sides compute different things, and no operator is at fault.
_REASONS = {Reason.TWINS_DIFFER, Reason.FAINT_DIFFERENCE, Reason.FAR_FROM_REFERENCE, Reason.KERNEL_AT_FAULT}


class Fault(NamedTuple):
    """Two sides that differ by more than rounding. It holds no tensors other than the tape's."""

    sides: list[Side]
    reference: int
    test_code: Collection[CodeType]
    inputs: Collection[Op]
    checker: OpChecker
    # The side that has no float64 result: stored values, or an opaque kernel's.
    fixed: int | None
    is_stored: bool
    blames_a_kernel: bool
    same_model: bool
    # The RMS difference that may remain once the fault is repaired.
    noise: float
    # The check has other calls, as in a loop.
    is_repeated: bool = False

    @classmethod
    def of(cls, case: Case, verdict: Verdict) -> "Fault | None":
        """Returns None unless the verdict is one for which a line can be sought."""
        if verdict.reason not in _REASONS:
            return None
        evidence = case.evidence
        fixed = case.stored.side if case.stored else next((index for index in (0, 1) if evidence.opaque(index)), None)
        noise = evidence.expected_float64_gap
        if case.opaque:
            noise = case.opaque_error.expected_error
        elif case.stored:
            noise = noise.plus(evidence.expected_joint_error)
        last_digits = sum(half for half, _ in filter(None, map(evidence.literal_precision, (0, 1))))
        return cls(
            evidence.sides,
            case.reference,
            case.test_code,
            evidence.inputs,
            evidence.checker,
            fixed,
            case.stored is not None,
            verdict.reason is Reason.KERNEL_AT_FAULT,
            run_same_model(evidence),
            noise.scaled(*SIDE_ERROR_LIMITS).rms + last_digits,
        )
