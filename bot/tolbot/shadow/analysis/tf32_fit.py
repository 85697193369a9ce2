"""TF32 and HF32 in a kernel that has no twin.

They would excuse a thousand times what float32 does, so the kernel's error must be the very one that they make.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch

from tolbot.model.device_specs import DEVICES
from tolbot.numerics.formats import FORMATS
from tolbot.numerics.thresholds import AGREE, TF32_AS_LARGE, TF32_BY_CHANCE, TF32_FACTOR, TF32_LESSENED
from tolbot.shadow.analysis.error_norms import norm_of, scale_bias, spread
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.execute import execute, real_value
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.stochastic_rounding import StochasticRounder
from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.tf32 import ReducedPrecision, Truncation
from tolbot.shadow.tape.trace import NoFloat64Error
from tolbot.shadow.tape.triton.launches import TritonLaunch


def fitting(
    evidence: Evidence, index: int, theirs: Sequence[Op], error: torch.Tensor
) -> tuple[dict[Op, Truncation], bool]:
    """The products of the other side that, cut short, imitate the kernel's error. Then whether none do that should."""
    allowed = set(map(_reduced, evidence.opaque(index)))
    products = [op for op in theirs if any(reduced.cuts(op.traits.products) for reduced in allowed)]
    if not products:
        return {}, False
    formats = {DEVICES[op.device].reduced_format for op in evidence.opaque(index) if any(_reduced(op))}
    ways = [Truncation(FORMATS[name].bits, to_nearest) for name in formats for to_nearest in (False, True)]
    imitated = {
        cut: evidence.deviation(1 - index, RoundingConfig("cut", truncations=dict.fromkeys(products, cut)))
        for cut in ways
    }
    left, cut = min((norm_of(error - imitation).rms, cut) for cut, imitation in imitated.items())
    real, expected = norm_of(error).rms, norm_of(imitated[cut]).rms
    # A wrong factor shows in what is left, though it be far smaller than the cut.
    factor = abs(scale_bias(error - imitated[cut], evidence.twins[1 - index]))
    scaled = (factor - TF32_FACTOR) * evidence.scale(1 - index) > TF32_BY_CHANCE * left / math.sqrt(error.numel())
    if left <= TF32_LESSENED * real and real <= TF32_AS_LARGE * expected and not scaled:
        for op in evidence.opaque(index):
            op.tf32 |= any(_reduced(op))  # The verdict names it.
        return dict.fromkeys(products, cut), False
    return {}, any(op.tf32 for op in products) and real > AGREE * expected


def errors_of(op: Op, cut: Truncation) -> dict[Ref, torch.Tensor]:
    """One trial leaves some elements nearly right by chance, so two more shake the operands by as much."""
    dice, exact = StochasticRounder("cut", op.index), execute(op, real_value)
    shaken = [execute(op, real_value, lambda _, tensor: dice.perturb(tensor, 2.0**-cut.bits)) for _ in range(2)]
    trials = execute(op, real_value, cut), *shaken
    return {
        ref: spread([ref.view(trial[ref.version] - exact[ref.version]) for trial in trials])
        for ref in op.outputs
        if ref.inexact and ref.version
    }


def is_possible(op: Op) -> bool:
    """`tl.dot` takes TF32 by default, whatever the flags say."""
    return any(_reduced(op)) or (isinstance(op.kernel, TritonLaunch) and op.device != "cpu" and not _is_traced(op))


def _reduced(op: Op) -> ReducedPrecision:
    """What was followed of a large launch tells more than the flags do."""
    if isinstance(op.kernel, TracedKernel) and _is_traced(op):
        return ReducedPrecision(*[any(node.tf32 for node in op.kernel.trace.nodes)] * 3)
    return op.reduced


def _is_traced(op: Op) -> bool:
    with suppress(NoFloat64Error):
        return op.trace is not None
    return False
