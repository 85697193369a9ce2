"""Rules for kernels that have more error than their precision explains."""

import math

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import EXCESS_ERROR_LIMITS, SIDE_ERROR_LIMITS, SIGNIFICANT_SHARE
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import ErrorNorm, norm_of
from tolbot.shadow.analysis.op_check import OpStatus
from tolbot.shadow.analysis.op_names import format_amount
from tolbot.shadow.analysis.opaque import measure_opaque, tf32_may_explain
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.error_patterns import ErrorPatterns
from tolbot.shadow.rules.float64_mismatch import carried_rounding
from tolbot.shadow.rules.inconclusive import NONFINITE_IN_FLOAT64
from tolbot.shadow.tape.imported_values import OUTSIDE
from tolbot.shadow.tape.ops import Op
from tolbot.shadow.tape.storages import DEVICE_GRAPH
from tolbot.tensors.dtypes import bits, name_of


def broken_operator(case: Case) -> Verdict | None:
    """Flags an operator whose result, on the inputs that it received, is further from float64 than rounding allows."""
    op, message = _worst_operator(case, OpStatus.BROKEN)
    return case.blame(op, Reason.BROKEN_OPERATOR, message) if op else None


def coarse_kernel(case: Case) -> Verdict | None:
    """Flags an operator whose error is explained only if it keeps intermediate values in low precision."""
    op, message = _worst_operator(case, OpStatus.INCONCLUSIVE)
    message = f"{message}. A kernel that keeps intermediate values in low precision could do that"
    return case.blame(op, Reason.COARSE_KERNEL, message) if op else None


def _worst_operator(case: Case, status: OpStatus) -> tuple[Op | None, str]:
    """Returns the worst operator with this status and a message about it, if such operators matter to the failure."""
    for index in (0, 1):
        op, added = case.evidence.worst_op_with_status(index, status) or (None, ErrorNorm())
        if op and not added.within(case.failure.scaled(SIGNIFICANT_SHARE)):
            op_check = case.evidence.checker.check(op)
            times, dtype = op_check.error_ratio, name_of(op_check.dtype)
            how = (
                f"has {format_amount(times)}× the expected {dtype} rounding error"
                if times < math.inf
                else "is not finite"
            )
            caveat = f". {op.kernel.caveat}" if op.kernel and op.kernel.caveat else ""
            return (
                op,
                f"in {case.text(index)}, {case.op_names.describe(op)} {how} on the inputs that it received{caveat}",
            )
    return None, ""


def kernel_at_fault(case: Case) -> Verdict | None:
    """Flags an opaque kernel whose error, against the other side in float64, is too large or unlike rounding.

    The verdict is inconclusive if the error is near the limit, or if a legitimate choice of precision may explain it.
    """
    if case.opaque is None:
        return None
    evidence, (index, dtype) = case.evidence, case.opaque
    other, op = evidence.sides[1 - index], evidence.opaque(index)[0]
    measured = case.opaque_error
    error, expected = norm_of(measured.error), measured.expected_error
    if not math.isfinite(error.worst):
        return NONFINITE_IN_FLOAT64
    pattern = ErrorPatterns(evidence, index, dtype, measured).describe_first()
    pattern = pattern or ("the error doesn't match that of TF32 or HF32" if measured.tf32_mismatch else None)
    if not pattern and error.within(expected.scaled(*SIDE_ERROR_LIMITS)):
        return None
    message = (
        f"{case.text(index)} comes from a kernel that tolbot cannot see into, and differs by up to {error.worst:.2g} "
        f"from {other.text} run in float64. That is {format_amount(error.ratio_to(expected))}× the expected "
        f"{name_of(dtype)} rounding error"
    )
    if error.within(expected.scaled(*EXCESS_ERROR_LIMITS)):
        qualifier = f"but {pattern}" if pattern else "which is too close to the limit to tell rounding from a bug"
    elif error.within(measure_opaque(evidence, index, dtype, torch.float64).expected_error.scaled(*SIDE_ERROR_LIMITS)):
        qualifier = f"unless the kernel keeps values in {name_of(dtype)} where {other.text} upcasts them"
    elif tf32_may_explain(evidence, index, dtype, error):
        qualifier = "unless the kernel multiplies in TF32 or HF32, which is possible here"
    elif carried := carried_rounding(case):
        return carried
    elif op.name == OUTSIDE and bits(dtype) >= bits(other.working_dtype):
        return because(Reason.FAR_FROM_REFERENCE, message)
    else:
        return case.blame(op, Reason.KERNEL_AT_FAULT, message)
    return case.blame(op, Reason.KERNEL_IN_DOUBT, f"{message}, {qualifier}")


def device_graph(case: Case) -> Verdict | None:
    """Flags a side that a CUDA or NPU graph may have written. That can hold a whole model, and so hide any bug."""
    for index in (0, 1):
        if any(op.name == DEVICE_GRAPH for op in case.evidence.ops[index]):
            return because(
                Reason.NO_TWIN,
                f"{case.text(index)} may come from {DEVICE_GRAPH}, whose kernels tolbot cannot see. To diagnose "
                "them, run them without the graph",
            )
    return None


def describe_opaque_steps(case: Case, verdict: Verdict) -> str:
    """Returns sentences on the steps that can't run in float64, and on how large a bug they could hide."""
    evidence, sentences = case.evidence, ""
    for index in (0, 1):
        opaque_ops = [(op, evidence.checker.check(op).why_not) for op in evidence.opaque(index)]
        if explained := next(((op, why) for op, why in opaque_ops if why), None):
            sentences += f" {case.op_names.describe(explained[0])} cannot be run in float64, since {explained[1]}."
        elif opaque_ops and verdict.cause.is_rounding:
            sentences += f" {case.text(index)} {case.describe_source(index)}, which tolbot cannot see into."
    if case.opaque and verdict.cause.is_rounding:
        detectable = case.opaque_error.expected_error.scaled(*EXCESS_ERROR_LIMITS)
        sentences += (
            f" A bug in it may go undetected below an error of {detectable.worst:.2g} at one element, "
            f"or {detectable.rms:.2g} in RMS."
        )
    return sentences
