"""Measures the error of an opaque kernel, which cannot be run in float64.

The other side's float64 result serves as the truth. The other side re-executed at the kernel's precision gives the
expected rounding error.
"""

import math
from typing import NamedTuple

import torch

from tolbot.numerics.thresholds import SIDE_ERROR_LIMITS, TYPICAL_KERNEL_SHARE, WIDE_SIDE_BITS_RATIO
from tolbot.shadow.analysis import tf32_fit
from tolbot.shadow.analysis.error_norms import ErrorNorm, norm_of, side_differences, typical_norm
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.tape.ops import Kind, Op, descendants
from tolbot.tensors.dtypes import bits


class OpaqueMeasurement(NamedTuple):
    """An opaque kernel's error at each element, with its expected rounding error."""

    error: torch.Tensor
    expected_error: ErrorNorm
    # The part of `expected_error` that does not allow for another order of summation.
    min_expected_error: ErrorNorm
    # Errors that rounding could have made, and how they were drawn.
    draws: list[torch.Tensor]
    config: RoundingConfig
    # TF32 or HF32 was on, but the error is not the one that it would make.
    tf32_mismatch: bool


def kernel_dtype(ops: list[Op], result: torch.dtype) -> torch.dtype:
    """Returns the narrowest floating-point dtype that these operators output, or `result` if they output none."""
    return min((ref.dtype for op in ops for ref in op.outputs if ref.inexact), key=bits, default=result)


def serves_as_float64(dtype: torch.dtype, other: Side) -> bool:
    """Returns whether an opaque side, such as a numpy reference, is wide enough to serve as its own float64 result."""
    return bits(dtype) >= WIDE_SIDE_BITS_RATIO * bits(other.working_dtype)


def measure_opaque(evidence: Evidence, index: int, dtype: torch.dtype, other_dtype: torch.dtype) -> OpaqueMeasurement:
    """Measures an opaque side whose kernel works in `dtype`.

    If `other_dtype` is wider, the other side is re-executed in `dtype`. Otherwise it keeps its dtypes and its upcasts.
    """
    other = 1 - index
    error = evidence.minus(evidence.real[index], evidence.float64_results[other])
    recast = _to_recast(evidence, other, dtype) if bits(other_dtype) > bits(dtype) else {}
    computed = [op for op in evidence.ops[other] if evidence.kind(op) is Kind.COMPUTED]
    internal_errors = {
        ref: most * (1.0 if op.tf32 else TYPICAL_KERNEL_SHARE)
        for op in computed
        for ref, most in evidence.checker.possible_internal_errors(op, dtype).items()
    }
    truncations, tf32_mismatch = (
        tf32_fit.fit_truncation(evidence, index, computed, error) if dtype == torch.float32 else ({}, False)
    )
    internal_errors |= {
        ref: most
        for op, truncation in truncations.items()
        for ref, most in tf32_fit.truncation_errors(op, truncation).items()
    }
    constants = {op for op in evidence.ops[other] if evidence.kind(op) is Kind.DATA}
    config = RoundingConfig(
        "opaque", "stochastic", recast=recast, internal_errors=internal_errors, perturbed_constants=constants
    )
    draws = side_differences(evidence.draws(config))
    ideal = evidence.deviation(
        other, RoundingConfig("ideal", "nearest", recast=recast, truncations=truncations)
    ).nan_to_num(0.0, 0.0, 0.0)
    final_rounding = norm_of(evidence.measured_part(evidence.spacing(index)) / math.sqrt(12)).scaled(1, math.sqrt(3))
    # The other side's operators were each checked, so its real error is rounding too.
    least = final_rounding.at_least(norm_of(ideal)).at_least(norm_of(evidence.errors[other]))
    return OpaqueMeasurement(error, typical_norm(draws).at_least(least), least, [*draws, ideal], config, tf32_mismatch)


def tf32_may_explain(evidence: Evidence, index: int, dtype: torch.dtype, error: ErrorNorm) -> bool:
    """Returns whether TF32 would explain the error, in matmuls that the other side lacks or that no flag governs."""
    if dtype != torch.float32 or not any(map(tf32_fit.is_possible, evidence.opaque(index))):
        return False
    # float16 has as many digits as TF32, and a hypothetical dtype has no limit on its exponent.
    return error.within(
        measure_opaque(evidence, index, torch.float16, torch.float64).expected_error.scaled(*SIDE_ERROR_LIMITS)
    )


def _to_recast(evidence: Evidence, other: int, dtype: torch.dtype) -> dict[Op, torch.dtype]:
    """Maps a wider reference's operators on data to `dtype`. Tables made from no data, such as positions, stay wide."""
    ops = [op for op in evidence.interpreter.ops if op in evidence.sides[other].ops]
    on_data = descendants(ops, [op for op in ops if evidence.kind(op) is Kind.DATA or op in evidence.inputs])
    return {
        op: dtype
        for op in on_data
        if all(bits(ref.dtype) > bits(dtype) for ref in op.outputs) and not op.traits.discrete
    }
