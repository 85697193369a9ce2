"""Puts the figures that a reviewer can check into a verdict."""

import math

import torch
from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.device_specs import has_float64
from tolbot.numerics.formats import TF32
from tolbot.numerics.thresholds import TRUTH_IS_ZERO
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_names import OpNames, amount
from tolbot.shadow.analysis.opaque import is_own_twin, kernel_dtype
from tolbot.shadow.analysis.quantizers import Unrounded
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.tensors.dtypes import bits, name_of, ulp

# A fault in the small elements is next to nothing in the typical element's ulps.
_WORTH_SAYING = 0.1


def rounding(evidence: Evidence, naming: OpNames, reference: int, kernel: int | None = None) -> Verdict:
    """`kernel` is the side that an opaque kernel of the precision in use made, if one did."""
    errors, actual = side_errors(evidence), 1 - reference
    at_fault = reference if errors[reference] > 2 * errors[actual] else actual
    op = evidence.opaque(at_fault)[0] if at_fault == kernel else evidence.noisiest(at_fault)
    texts = [side.text for side in evidence.sides]
    details = (
        f"Against float64, {texts[actual]} errs by {errors[actual]:.2g} and {texts[reference]} by "
        f"{errors[reference]:.2g} (RMS).{f' The most comes from {naming.place(op)}.' if op else ''}"
    )
    if not any(errors):  # Sides that work in float64 are their own twins.
        gap = norm_of(evidence.minus(*evidence.real)).rms
        details = f"The sides differ by {gap:.2g} (RMS), where it explains about {evidence.twin_noise.rms:.2g}."
    precision = _precision(evidence, op)[0]
    verdict = Verdict(cause=Cause.ROUNDING, explanation=f"{precision} rounding explains it. {details}")
    # A reference that is computed in float64 can be made no wider.
    if at_fault == reference and not (op and precision == "float64"):
        verdict = Verdict(
            cause=Cause.REFERENCE,
            explanation=f"The reference should be computed wider: most of the error is its own. {details}",
            advice=f"Compute {texts[reference]} in float64{_how(op)}.",
        )
    return naming.blame(with_figures(replace(verdict, precision=precision), evidence, reference, op), op)


def _how(op: Op | None) -> str:
    if op is None:
        return ", and keep more of its digits"
    return "" if has_float64(op.device) else f" on the CPU, with `.cpu().double()`: on {op.device} a cast gives float32"


def with_figures(verdict: Verdict, evidence: Evidence, reference: int, source: Op | None = None) -> Verdict:
    gap = evidence.minus(*evidence.real).abs()
    scale = evidence.scale(1 - reference if evidence.opaque(reference) else reference)
    errors = [error if math.isfinite(error) else None for error in side_errors(evidence)]
    verdict = replace(verdict, actual_error=errors[1 - reference], reference_error=errors[reference])
    verdict.reference_rms, verdict.truth_is_zero = scale, scale <= TRUTH_IS_ZERO * norm_of(gap).rms
    if not verdict.truth_is_zero:
        name, significand = _precision(evidence, source)
        # Small elements count in the typical element's unit: their own says little where terms cancel.
        unit = ulp(evidence.real[reference].abs().double().clamp(min=scale), torch.float64) * 2.0 ** (53 - significand)
        if math.isfinite(ulps := float((gap / unit).amax())):
            verdict.ulps = ulps
            if ulps >= _WORTH_SAYING or verdict.cause.is_rounding:
                verdict.explanation += f" The greatest difference is {amount(ulps)} ulp of {name}."
    return verdict


def side_errors(evidence: Evidence) -> list[float]:
    """In RMS. A side with no twin of its own, such as a literal or an opaque kernel, is held against the other's."""
    twins = list(evidence.twins)
    for index, ops in enumerate(evidence.ops):
        if evidence.opaque(index) or not any(op.is_arithmetic and op.reads for op in ops):
            exact = not any(evidence.kind(op) in (Kind.DATA, Kind.OPAQUE) for op in ops) and not evidence.opaque(
                1 - index
            )
            exact = exact or _is_truer(evidence, index)
            twins = [twins[index if exact else 1 - index]] * 2
            if not exact:
                break
    return [norm_of(evidence.minus(real, twin)).rms for real, twin in zip(evidence.real, twins, strict=True)]


def _is_truer(evidence: Evidence, index: int) -> bool:
    """Whether a side is nearer the truth than the other's twin, which starts from constants that were rounded."""
    other = 1 - index
    constants = (ref.dtype for op in evidence.ops[other] if evidence.kind(op) is Kind.DATA for ref in op.outputs)
    if evidence.opaque(other) or min(map(bits, constants), default=64) >= bits(evidence.sides[index].ref.dtype):
        return False
    if unseen := evidence.opaque(index):
        return is_own_twin(kernel_dtype(unseen, evidence.sides[index].ref.dtype), evidence.sides[other])
    literal = evidence.literal(index)
    return literal is not None and literal[0] < norm_of(evidence.minus(*evidence.twins)).rms


def _precision(evidence: Evidence, source: Op | None) -> tuple[str, int]:
    """That of the operator that adds the most error, or else the coarsest in use."""
    if source and isinstance(source.kernel, Unrounded):
        return f"{source.kernel.bits}-bit", source.kernel.bits
    ops = [source] if source else [op for ops in evidence.ops for op in ops]
    dtypes = [ref.dtype for op in ops for ref in op.outputs] or [side.ref.dtype for side in evidence.sides]
    inside = [
        node
        for op in filter(evidence.program.computes, ops)
        if op.trace
        for node in op.trace.nodes
        if node.literal is None
    ]
    dtype = min([torch.float64, *dtypes, *{node.dtype for node in inside if node.dtype}], key=bits)
    if bits(dtype) > TF32.bits and any(step.tf32 for steps in (ops, inside) for step in steps):
        return TF32.name, TF32.bits
    return name_of(dtype.to_real()), bits(dtype)
