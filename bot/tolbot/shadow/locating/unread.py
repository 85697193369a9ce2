"""Finds a Triton load that skips part of its tensor. Addresses and masks are integers, and leave no step to blame."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from tolbot.shadow.locating.steps import Step, ancestry
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.triton.launches import TritonLaunch


class Unread(NamedTuple):
    """A load, and how much of the kernel's `argument` no load of the launch reads."""

    load: Step
    argument: str
    skipped: int
    total: int


def unread_behind(step: Step, other_side: Collection[Op]) -> Unread | None:
    """Looks among the loads behind a step of a launch for one whose tensor has values that are never read.

    A kernel may well skip a cache's unused rows. So the other side must compute on those values, or else, for an
    intermediate result, the load must feed the step directly.
    """
    launch = step.op.kernel
    if not isinstance(launch, TritonLaunch) or launch.trace.sample:
        return None
    direct = ancestry([step], lambda child, parent: parent.op is step.op and not parent.computes)
    behind = {each.node: each for each in ancestry([step], lambda child, parent: parent.op is step.op)}
    theirs = [ref for op in other_side if op.traits.casts or _computes_on_all(op) for ref in op.inputs]
    for name, (source, ref) in launch.tensor_arguments().items():
        assert ref.version
        is_argument, is_read, loads = _covered([ref]), torch.zeros(ref.version.length, dtype=torch.bool), []
        for node in launch.trace.nodes:
            if node.loads is not None and node.operands[0] is source and is_argument[node.loads].any():
                is_read[node.loads] = True
                loads += [behind[node]] if node in behind else []
        is_skipped = is_argument & ~is_read
        if ref.version.op in other_side:
            is_skipped &= _covered([each for each in theirs if each.version is ref.version])
        else:
            loads = [load for load in loads if load in direct]
        # A table may hold each value twice, and a buffer may be padded with zeros.
        values = ref.version.real.double()
        skipped = values[is_skipped & (values != 0) & values.isfinite()]
        if loads and not torch.isin(skipped, values[is_read]).all():
            return Unread(loads[0], name, int(is_skipped.sum()), int(is_argument.sum()))
    return None


def _computes_on_all(op: Op) -> bool:
    return op.is_arithmetic and op.name != "embedding" and not isinstance(op.kernel, TritonLaunch)


def _covered(views: Sequence[Ref]) -> torch.Tensor:
    """Returns a mask of the elements of one storage that lie in any of these views of it."""
    mask = torch.zeros(views[0].version.length if views and views[0].version else 1, dtype=torch.bool)
    for view in views:
        mask.as_strided(view.size, view.stride, view.offset).fill_(True)
    return mask
