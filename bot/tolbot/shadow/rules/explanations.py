"""Writes the verdict for plain rounding, and adds error statistics that a reviewer can check to any verdict."""

import math
from contextlib import suppress

import torch
from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.device_specs import has_float64
from tolbot.numerics.formats import FP8_SUM, TF32
from tolbot.numerics.thresholds import REFERENCE_ERROR_RATIO, ZERO_RESULT_SHARE
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import OutOfTimeError, RoundingConfig
from tolbot.shadow.analysis.op_names import format_amount
from tolbot.shadow.analysis.opaque import kernel_dtype, serves_as_float64
from tolbot.shadow.analysis.quantizers import SkippedRounding
from tolbot.shadow.rules.case import Case
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.tensors.dtypes import bits, name_of, ulp

# A bug in the small elements is next to nothing in ulps of the typical element, so a number below this would mislead.
_MIN_ULPS_TO_MENTION = 0.1


def rounding_verdict(case: Case) -> Verdict:
    """Returns the verdict `rounding`, or `reference` if the reference has over twice the other side's error.

    Stored values are at fault only for having too few digits: those of a wider run would fail the check as well.
    """
    evidence, op_names, reference = case.evidence, case.op_names, case.reference
    errors, actual = side_errors(evidence), 1 - reference
    last_digit, _ = evidence.literal_precision(reference) or (0.0, 0)
    is_a_run = case.stored is not None and (case.stored.measured is not None or last_digit < errors[reference])
    at_fault = reference if errors[reference] > REFERENCE_ERROR_RATIO * errors[actual] and not is_a_run else actual
    is_opaque = case.opaque is not None and case.opaque.side == at_fault
    op = evidence.opaque(at_fault)[0] if is_opaque else evidence.largest_error_source(at_fault)
    # A reference that is computed in float64 can be made no wider.
    blames_reference = at_fault == reference and not (op and _precision(evidence, op)[0] == "float64")
    if op and not is_opaque and op not in evidence.differing_ops(at_fault):
        with suppress(OutOfTimeError):
            op = _largest_source_of_difference(evidence)
    texts = [side.text for side in evidence.sides]
    details = (
        f"Against float64, {texts[actual]} has an RMS error of {errors[actual]:.2g} and {texts[reference]} of "
        f"{errors[reference]:.2g}.{f' The largest source of error is {op_names.describe(op)}.' if op else ''}"
    )
    if not any(errors):  # Both sides already work in float64, so neither has an error against it.
        gap = norm_of(evidence.minus(*evidence.real)).rms
        details = (
            f"The operands differ by {gap:.2g} (RMS), and about {evidence.expected_float64_gap.rms:.2g} is expected."
        )
    precision = _precision(evidence, op)[0]
    verdict = Verdict(cause=Cause.ROUNDING, explanation=f"{precision} rounding explains it. {details}")
    if blames_reference:
        verdict = Verdict(
            cause=Cause.REFERENCE,
            explanation=f"Most of the error is in the reference, which needs a higher precision. {details}",
            advice=f"Compute {texts[reference]} in float64{_advice_ending(op)}.",
        )
    return op_names.blame(with_error_statistics(replace(verdict, precision=precision), evidence, reference, op), op)


def _largest_source_of_difference(evidence: Evidence) -> Op | None:
    """Returns the operator that adds the most error to either side, leaving out the error that they share."""
    differing = [evidence.differing_ops(index) for index in (0, 1)]
    added = [norm_of(evidence.deviation(i, RoundingConfig("blame", real_errors=set(differing[i])))).rms for i in (0, 1)]
    index = added.index(max(added))
    return evidence.largest_error_source(index, differing[index])


def _advice_ending(op: Op | None) -> str:
    """Returns the words that complete "Compute the reference in float64". `op` adds the most error, if any does."""
    if op is None:
        return ", and keep more of its digits"
    return "" if has_float64(op.device) else f" on the CPU, with `.cpu().double()`: on {op.device} a cast gives float32"


def with_error_statistics(verdict: Verdict, evidence: Evidence, reference: int, source: Op | None = None) -> Verdict:
    """Adds each side's error, the true result's RMS and the greatest difference in ulps to a verdict.

    `source` is the operator that adds the most error. The ulps are of its precision.
    """
    gap = evidence.minus(*evidence.real).abs()
    scale = evidence.result_rms(1 - reference if evidence.opaque(reference) else reference)
    errors = [error if math.isfinite(error) else None for error in side_errors(evidence)]
    verdict = replace(verdict, actual_error=errors[1 - reference], reference_error=errors[reference])
    verdict.reference_rms, verdict.truth_is_zero = scale, scale <= ZERO_RESULT_SHARE * norm_of(gap).rms
    if not verdict.truth_is_zero:
        name, significand = _precision(evidence, source)
        # Small elements are measured in ulps of the typical element: their own ulp says little where terms cancel.
        unit = ulp(evidence.real[reference].abs().double().clamp(min=scale), torch.float64) * 2.0 ** (53 - significand)
        if math.isfinite(ulps := float((gap / unit).amax())):
            verdict.ulps = ulps
            if ulps >= _MIN_ULPS_TO_MENTION or verdict.cause.is_rounding:
                verdict.explanation += f" The greatest absolute difference is {format_amount(ulps)} ulp of {name}."
    return verdict


def side_errors(evidence: Evidence) -> list[float]:
    """Returns each side's RMS error against float64.

    A side with no float64 result, such as a literal or an opaque kernel, is measured against the other side's.
    """
    truths = list(evidence.float64_results)
    for index, ops in enumerate(evidence.ops):
        if evidence.opaque(index) or not any(op.is_arithmetic and op.reads for op in ops):
            exact = not any(evidence.kind(op) in (Kind.DATA, Kind.OPAQUE) for op in ops) and not evidence.opaque(
                1 - index
            )
            exact = exact or _is_more_exact(evidence, index)
            truths = [truths[index if exact else 1 - index]] * 2
            if not exact:
                break
    return [norm_of(evidence.minus(real, truth)).rms for real, truth in zip(evidence.real, truths, strict=True)]


def _is_more_exact(evidence: Evidence, index: int) -> bool:
    """Returns whether a side is more exact than the other's float64 result, which starts from rounded constants."""
    other = 1 - index
    constants = (ref.dtype for op in evidence.ops[other] if evidence.kind(op) is Kind.DATA for ref in op.outputs)
    if evidence.opaque(other) or min(map(bits, constants), default=64) >= bits(evidence.sides[index].ref.dtype):
        return False
    if opaque_ops := evidence.opaque(index):
        return serves_as_float64(kernel_dtype(opaque_ops, evidence.sides[index].ref.dtype), evidence.sides[other])
    literal = evidence.literal_precision(index)
    return literal is not None and literal[0] < norm_of(evidence.minus(*evidence.float64_results)).rms


def _precision(evidence: Evidence, source: Op | None) -> tuple[str, int]:
    """Returns the name and significand bits of `source`'s precision, or without one, of the lowest in use."""
    if source and isinstance(source.kernel, SkippedRounding):
        return f"{source.kernel.bits}-bit", source.kernel.bits
    if source is None and evidence.is_in_float64:
        return "float64", bits(torch.float64)
    ops = [source] if source else [op for ops in evidence.ops for op in ops]
    dtypes = [ref.dtype for op in ops for ref in op.outputs] or [side.ref.dtype for side in evidence.sides]
    for index, side in enumerate(evidence.sides):
        if source in (opaque := evidence.opaque(index)) and not any(dtype.is_floating_point for dtype in dtypes):
            dtypes.append(kernel_dtype(opaque, side.working_dtype))  # It gave integers, such as the bits of floats.
    inside = [
        node
        for op in filter(evidence.interpreter.computes, ops)
        if op.trace
        for node in op.trace.nodes
        if node.literal is None and node.operands
    ]
    dtype = min([torch.float64, *dtypes, *{node.dtype for node in inside if node.dtype}], key=bits)
    if bits(dtype) > TF32.bits and any(step.tf32 for steps in (ops, inside) for step in steps):
        return TF32.name, TF32.bits
    if bits(dtype) > FP8_SUM.bits and any(node.on_chip for node in inside):
        return FP8_SUM.name, FP8_SUM.bits
    return name_of(dtype.to_real()), bits(dtype)
