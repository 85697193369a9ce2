"""Rules for kernels that err more than their arithmetic allows."""

import math

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import CLEARLY_EXCESS, EXPLAINED, MATTERS
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import ErrorNorm, norm_of
from tolbot.shadow.analysis.op_check import OpStatus
from tolbot.shadow.analysis.op_names import amount
from tolbot.shadow.analysis.opaque import may_be_reduced, measure_opaque
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.error_patterns import ErrorPatterns
from tolbot.shadow.rules.float64_mismatch import carried_rounding
from tolbot.shadow.rules.inconclusive import NO_FINITE_TWIN
from tolbot.shadow.tape.imported_values import OUTSIDE
from tolbot.shadow.tape.ops import Op
from tolbot.tensors.dtypes import bits, name_of


def broken_operator(case: Case) -> Verdict | None:
    op, found = _unsound(case, OpStatus.BROKEN)
    return case.blame(op, Reason.BROKEN_OPERATOR, found) if op else None


def coarse_kernel(case: Case) -> Verdict | None:
    op, found = _unsound(case, OpStatus.DOUBTFUL)
    found = f"{found}. A kernel that rounds coarsely inside could do that"
    return case.blame(op, Reason.COARSE_KERNEL, found) if op else None


def _unsound(case: Case, standing: OpStatus) -> tuple[Op | None, str]:
    """The worst operator of this standing, if such operators make a real part of the failure."""
    for index in (0, 1):
        op, added = case.evidence.suspects(index, standing) or (None, ErrorNorm())
        if op and not added.within(case.failure.scaled(MATTERS)):
            vetting = case.evidence.vetter.check(op)
            times, dtype = vetting.times, name_of(vetting.dtype)
            how = f"errs {amount(times)}× as much as {dtype} explains" if times < math.inf else "is not finite"
            caveat = f". {op.kernel.caveat}" if op.kernel and op.kernel.caveat else ""
            return op, f"in {case.text(index)}, {case.naming.place(op)} {how}, on its own real inputs{caveat}"
    return None, ""


def kernel_at_fault(case: Case) -> Verdict | None:
    if case.opaque is None:
        return None
    evidence, (index, dtype) = case.evidence, case.opaque
    other, op = evidence.sides[1 - index], evidence.opaque(index)[0]
    measured = case.opaque_error
    error, yardstick = norm_of(measured.error), measured.yardstick
    if not math.isfinite(error.worst):
        return NO_FINITE_TWIN
    oddity = ErrorPatterns(evidence, index, dtype, measured).first()
    oddity = oddity or ("its error is not the one that TF32 or HF32 would make" if measured.unlike_a_cut else None)
    if not oddity and error.within(yardstick.scaled(*EXPLAINED)):
        return None
    found = (
        f"{case.text(index)} comes from an opaque kernel, and lies up to {error.worst:.2g} from {other.text} in "
        f"float64. That is {amount(error.times(yardstick))}× what {name_of(dtype)} explains"
    )
    if error.within(yardstick.scaled(*CLEARLY_EXCESS)):
        doubt = f"but {oddity}" if oddity else "which is too near the limit to call"
    elif error.within(measure_opaque(evidence, index, dtype, torch.float64).yardstick.scaled(*EXPLAINED)):
        doubt = f"unless the kernel keeps values in {name_of(dtype)} that {other.text} widens"
    elif may_be_reduced(evidence, index, dtype, error):
        doubt = "unless it multiplies in TF32 or HF32, which it may"
    elif carried := carried_rounding(case):
        return carried
    elif op.name == OUTSIDE and bits(dtype) >= bits(other.working_dtype):
        return because(Reason.FAR_FROM_REFERENCE, found)
    else:
        return case.blame(op, Reason.KERNEL_AT_FAULT, found)
    return case.blame(op, Reason.KERNEL_IN_DOUBT, f"{found}, {doubt}")


def what_is_opaque(case: Case, verdict: Verdict) -> str:
    """Returns sentences on the steps that could not be followed, and on what that leaves unseen."""
    evidence, words = case.evidence, ""
    for index in (0, 1):
        unseen = [(op, evidence.vetter.check(op).why_not) for op in evidence.opaque(index)]
        if explained := next(((op, why) for op, why in unseen if why), None):
            words += f" {case.naming.place(explained[0])} is opaque: it has no twin, since {explained[1]}."
        elif unseen and verdict.cause.is_rounding:
            words += f" {case.text(index)} {case.source(index)}, which is opaque."
    if case.opaque and verdict.cause.is_rounding:
        least = case.opaque_error.yardstick.scaled(*CLEARLY_EXCESS)
        words += f" A fault in it may go unseen below {least.worst:.2g} at one element, or {least.rms:.2g} in RMS."
    return words
