"""Measures a kernel that has no twin.

The other side's twin is the truth, and the other side replayed at the kernel's precision is the yardstick.
"""

import math
from typing import NamedTuple

import torch

from tolbot.numerics.thresholds import EXPLAINED, OWN_TWIN, TYPICAL_SHARE
from tolbot.shadow.analysis import tf32_fit
from tolbot.shadow.analysis.error_norms import ErrorNorm, between, norm_of, typical
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.tape.ops import Kind, Op, descendants
from tolbot.tensors.dtypes import bits


class OpaqueError(NamedTuple):
    error: torch.Tensor
    yardstick: ErrorNorm
    # The part of the yardstick that allows for no other order of summation.
    least: ErrorNorm
    # Errors that rounding could have made, and how they were drawn.
    draws: list[torch.Tensor]
    lane: RoundingConfig
    # It may multiply in TF32 or HF32, but errs otherwise than that would make it.
    unlike_a_cut: bool


def kernel_dtype(ops: list[Op], result: torch.dtype) -> torch.dtype:
    return min((ref.dtype for op in ops for ref in op.outputs if ref.inexact), key=bits, default=result)


def is_own_twin(dtype: torch.dtype, other: Side) -> bool:
    """A much wider opaque side, such as a numpy reference, is as good as a twin."""
    return bits(dtype) >= OWN_TWIN * bits(other.working_dtype)


def measure_opaque(evidence: Evidence, index: int, dtype: torch.dtype, others: torch.dtype) -> OpaqueError:
    """`dtype` is the kernel's precision. If the other side's, `others`, is no wider, its widenings are respected."""
    other = 1 - index
    error = evidence.minus(evidence.real[index], evidence.twins[other])
    recast = _to_recast(evidence, other, dtype) if bits(others) > bits(dtype) else {}
    computed = [op for op in evidence.ops[other] if evidence.kind(op) is Kind.COMPUTED]
    slack = {
        ref: most * (1.0 if op.tf32 else TYPICAL_SHARE)
        for op in computed
        for ref, most in evidence.vetter.inner_errors(op, dtype).items()
    }
    cut, unlike_a_cut = tf32_fit.fitting(evidence, index, computed, error) if dtype == torch.float32 else ({}, False)
    slack |= {ref: most for op, way in cut.items() for ref, most in tf32_fit.errors_of(op, way).items()}
    constants = {op for op in evidence.ops[other] if evidence.kind(op) is Kind.DATA}
    lane = RoundingConfig("opaque", "chance", recast=recast, slack=slack, loose_constants=constants)
    draws = between(evidence.draws(lane))
    ideal = evidence.deviation(other, RoundingConfig("ideal", "nearest", recast=recast, truncations=cut)).nan_to_num(
        0.0, 0.0, 0.0
    )
    last_rounding = norm_of(evidence.spacing(index) / math.sqrt(12)).scaled(1, math.sqrt(3))
    # The other side's operators were each vetted, so what it really errs is rounding too.
    least = last_rounding.at_least(norm_of(ideal)).at_least(norm_of(evidence.errors[other]))
    return OpaqueError(error, typical(draws).at_least(least), least, [*draws, ideal], lane, unlike_a_cut)


def may_be_reduced(evidence: Evidence, index: int, dtype: torch.dtype, error: ErrorNorm) -> bool:
    """Whether TF32 would explain the error, in products that the other side doesn't show or that no flag governs."""
    if dtype != torch.float32 or not any(map(tf32_fit.is_possible, evidence.opaque(index))):
        return False
    # float16 has as many digits, and a precision that is only tried on has no limit on its exponent.
    return error.within(measure_opaque(evidence, index, torch.float16, torch.float64).yardstick.scaled(*EXPLAINED))


def _to_recast(evidence: Evidence, other: int, dtype: torch.dtype) -> dict[Op, torch.dtype]:
    """The operators of a wider reference that work on data. Tables made from nothing, like positions, stay wide."""
    ops = [op for op in evidence.program.ops if op in evidence.sides[other].ops]
    on_data = descendants(ops, [op for op in ops if evidence.kind(op) is Kind.DATA or op in evidence.inputs])
    return {
        op: dtype for op in on_data if all(bits(ref.dtype) > bits(dtype) for ref in op.outputs) and not op.traits.steps
    }
