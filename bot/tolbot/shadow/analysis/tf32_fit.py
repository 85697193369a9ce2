"""Tests whether TF32 or HF32 explains the error of an opaque kernel.

They would excuse a thousand times the error that float32 does, so the kernel's error must match the very error that
they make.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch

from tolbot.model.device_specs import DEVICES
from tolbot.numerics.formats import FORMATS
from tolbot.numerics.thresholds import (
    AGREE_RATIO,
    TF32_MAX_ERROR_RATIO,
    TF32_MAX_REMAINING_SHARE,
    TF32_MAX_SCALE_BIAS,
    TF32_SCALE_BIAS_SIGMAS,
)
from tolbot.shadow.analysis.error_norms import elementwise_rms, norm_of, scale_bias
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.execute import execute, real_value
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.stochastic_rounding import StochasticRounder
from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.tf32 import ReducedPrecision, Truncation
from tolbot.shadow.tape.trace import NoFloat64Error
from tolbot.shadow.tape.triton.launches import TritonLaunch


def fit_truncation(
    evidence: Evidence, index: int, other_ops: Sequence[Op], error: torch.Tensor
) -> tuple[dict[Op, Truncation], bool]:
    """Tests whether TF32 explains an opaque kernel's error.

    Returns the other side's matmuls and convolutions that, truncated, reproduce the error, and whether TF32 was on but
    did not match.
    """
    allowed = set(map(_reduced_precision, evidence.opaque(index)))
    matmuls = [op for op in other_ops if any(reduced.truncates(op.traits.matmul_kind) for reduced in allowed)]
    if not matmuls:
        return {}, False
    formats = {DEVICES[op.device].reduced_format for op in evidence.opaque(index) if any(_reduced_precision(op))}
    truncations = [Truncation(FORMATS[name].bits, to_nearest) for name in formats for to_nearest in (False, True)]
    emulated = {
        truncation: evidence.deviation(1 - index, RoundingConfig("cut", truncations=dict.fromkeys(matmuls, truncation)))
        for truncation in truncations
    }
    remainder, truncation = min(
        (norm_of(error - emulation).rms, truncation) for truncation, emulation in emulated.items()
    )
    real, expected = norm_of(error).rms, norm_of(emulated[truncation]).rms
    # A wrong scale factor shows in the remainder, even if it is far smaller than the truncation error.
    factor = abs(scale_bias(error - emulated[truncation], evidence.measured_part(evidence.float64_results[1 - index])))
    scaled = (factor - TF32_MAX_SCALE_BIAS) * evidence.result_rms(
        1 - index
    ) > TF32_SCALE_BIAS_SIGMAS * remainder / math.sqrt(error.numel())
    if remainder <= TF32_MAX_REMAINING_SHARE * real and real <= TF32_MAX_ERROR_RATIO * expected and not scaled:
        for op in evidence.opaque(index):
            op.tf32 |= any(_reduced_precision(op))  # The verdict names it.
        return dict.fromkeys(matmuls, truncation), False
    return {}, any(op.tf32 for op in matmuls) and real > AGREE_RATIO * expected


def truncation_errors(op: Op, truncation: Truncation) -> dict[Ref, torch.Tensor]:
    """Estimates the error that truncation adds at each element of each output.

    One trial leaves some elements nearly right by luck, so two more perturb the operands by as much.
    """
    rounder, exact = StochasticRounder("cut", op.index), execute(op, real_value)
    perturbed = [
        execute(op, real_value, lambda _, tensor: rounder.perturb(tensor, 2.0**-truncation.bits)) for _ in range(2)
    ]
    trials = execute(op, real_value, truncation), *perturbed
    return {
        ref: elementwise_rms([ref.view(trial[ref.version] - exact[ref.version]) for trial in trials])
        for ref in op.outputs
        if ref.inexact and ref.version
    }


def is_possible(op: Op) -> bool:
    """Returns whether the operator may have used TF32 or HF32. `tl.dot` does by default, whatever the flags say."""
    return any(_reduced_precision(op)) or (
        isinstance(op.kernel, TritonLaunch) and op.device != "cpu" and op.kernel.target.has_tf32 and not _is_traced(op)
    )


def _reduced_precision(op: Op) -> ReducedPrecision:
    """Returns where the operator may use reduced precision. Even a partial trace says more than the flags do."""
    if isinstance(op.kernel, TracedKernel) and _is_traced(op):
        return ReducedPrecision(*[any(node.tf32 for node in op.kernel.trace.nodes)] * 3)
    return op.reduced_precision


def _is_traced(op: Op) -> bool:
    with suppress(NoFloat64Error):
        return op.trace is not None
    return False
