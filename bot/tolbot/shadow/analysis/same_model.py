"""Detects that both sides run the same model, so that only its precision or its device should differ."""

from collections import Counter

import torch

from tolbot.numerics.thresholds import SAME_MODEL_SHARE
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.python_scalars import numbers_in
from tolbot.shadow.tape.kernels.traced import TracedKernel

_FINFO_CONSTANTS = {
    value
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for value in (torch.finfo(dtype).eps, torch.finfo(dtype).tiny)
}


def run_same_model(evidence: Evidence) -> bool:
    """Returns whether both sides run mostly the same operators in the same kinds of module.

    It is False if a custom kernel replaces a layer, or if a constant depends on the dtype.
    """
    computed = [[op for op in ops if op.is_arithmetic and evidence.interpreter.computes(op)] for ops in evidence.ops]
    if any(map(evidence.opaque, (0, 1))) or any(isinstance(op.kernel, TracedKernel) for ops in computed for op in ops):
        return False
    steps = [Counter((type(op.modules[1]), op.name) for op in ops if op.modules) for ops in computed]
    if (steps[0] & steps[1]).total() < max(SAME_MODEL_SHARE * max(counts.total() for counts in steps), 1):
        return False
    return _FINFO_CONSTANTS.isdisjoint(numbers_in(computed[0]) ^ numbers_in(computed[1]))
