"""Rules for sides whose float64 results disagree, so that they may not do the same mathematics."""

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import ESTIMATE_SAFETY_FACTOR, SIGNIFICANT_SHARE
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis import operands
from tolbot.shadow.analysis.python_scalars import is_exact_literal, numbers_in
from tolbot.shadow.analysis.quantizers import quantizers
from tolbot.shadow.rules import float64_agreement, inconclusive
from tolbot.shadow.rules.case import Case
from tolbot.shadow.tape.imported_values import OUTSIDE
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.tensors.dtypes import bits, name_of


def float64_results_differ(case: Case) -> Verdict | None:
    """Flags float64 results that disagree."""
    evidence = case.evidence
    if not case.differs_in_float64:
        return None
    if evidence.unfrozen_float64_results is None:
        return inconclusive.flipped_mask_verdict(case)
    if not evidence.minus(*evidence.unfrozen_float64_results).isfinite().all():
        return inconclusive.NONFINITE_IN_FLOAT64
    return (
        carried_rounding(case)
        or _irreversible_quantization(case)
        or float64_agreement.disagreement(evidence, _are_fully_traced(case))
    )


def _irreversible_quantization(case: Case) -> Verdict | None:
    """Flags a side whose quantization the float64 run can't undo, if the failure is small enough to come from that."""
    evidence = case.evidence

    def is_quantized(ops: list[Op]) -> bool:
        stored = (ref for op in ops if op.weight and evidence.kind(op) is Kind.DATA for ref in op.outputs)
        return bool(quantizers(ops)) or any(ref.dtype in (torch.int8, torch.uint8) for ref in stored)

    quantized = [index for index in (0, 1) if not evidence.is_unquantized and is_quantized(evidence.ops[index])]
    if len(quantized) != 1 or case.failure.rms > SIGNIFICANT_SHARE * evidence.result_rms(1 - quantized[0]):
        return None
    message = f"{case.text(quantized[0])} uses quantized values that were packed, or were made before the test"
    return because(Reason.ROUNDS_ON_PURPOSE, f"{message}, so a float64 run can't undo their rounding")


def _are_fully_traced(case: Case) -> bool:
    """Returns whether both sides are computed by operators that tolbot follows from their inputs.

    A number that went through Python, and a stored or opaque result, may carry rounding that float64 doesn't undo.
    """
    computed = all(any(op.is_arithmetic and op.reads for op in ops) for ops in case.evidence.ops)
    given = (op for ops in case.evidence.ops for op in ops)
    numbers = not all(map(is_exact_literal, numbers_in(filter(case.evidence.interpreter.computes, given))))
    return computed and not any(map(case.evidence.opaque, (0, 1))) and not (case.recording.numbers and numbers)


def carried_rounding(case: Case) -> Verdict | None:
    """Flags a side that numpy or Python may have computed from rounded results, such as `.item()` values.

    The float64 run can't undo that rounding. The rule applies only if it could explain the failure.
    """
    evidence = case.evidence
    numbers = [numbers_in(filter(evidence.interpreter.computes, ops)) for ops in evidence.ops]
    for index, side in enumerate(evidence.sides):
        # A number that Python computed can look like a literal, or be passed to an operator.
        is_bare_scalar = not side.ref.size and all(evidence.kind(op) is Kind.DATA for op in side.ops)
        fed_back = not all(map(is_exact_literal, numbers[index] - numbers[1 - index]))
        outside = is_bare_scalar or fed_back or any(op.name == OUTSIDE for op in evidence.opaque(index))
        sources = operands.unused_exports(case.recording, evidence.sides) if outside else []
        dtype = min((operands.Side.of("", ref).working_dtype for ref in sources), key=bits, default=torch.float64)
        if sources and case.failure.worst <= ESTIMATE_SAFETY_FACTOR * 2.0 ** -bits(dtype) * evidence.result_rms(
            1 - index
        ):
            source = "uses a number from Python" if fed_back else case.describe_source(index)
            message = f"{side.text} {source}, and may carry the rounding error of earlier {name_of(dtype)} results"
            return because(Reason.CARRIED_ROUNDING, message)
    return None
