"""Adds to the tape what it can't see of weights: that they were loaded, and that one side's are cast from another's."""

from collections.abc import Iterator, Sequence
from itertools import permutations

import torch

from tolbot.numerics.thresholds import MAX_CONSTANT_ELEMENTS
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, in_order
from tolbot.shadow.tape.storages import Storages, is_plain
from tolbot.tensors.dtypes import bits

# This many leading values are enough to pick out a tensor's likely source.
_FIRST_VALUES = 16


def link_weights(storages: Storages, operands: Sequence[Ref]) -> None:
    """Corrects the tape behind a check's operands: marks weights as such, and links copies to their sources."""
    sides = [ancestors([ref.version]) for ref in operands]
    for model in {op.modules[0] for ops in sides for op in ops if op.modules}:
        for tensor in filter(is_plain, (*model.parameters(), *model.buffers())):
            _mark_as_weight(storages.version(tensor))
    for mine, theirs in permutations(sides):
        _link_casts(list(_weight_sources(mine - theirs)), list(_weight_sources(theirs)))


def _mark_as_weight(version: Version | None) -> None:
    """Marks the ops that made a parameter or buffer as weights. An opaque source among them becomes input data."""
    while version:
        op = version.op
        op.weight = True
        if op.kind is Kind.OPAQUE and not op.reads and not op.kernel:
            op.kind, op.name = Kind.DATA, "data"
        version = op.reads[-1] if op.traits.moves and op.reads else version.before


def _weight_sources(ops: set[Op]) -> Iterator[Version]:
    """Yields the floating-point input data that a module holds, or that is large and older than the test."""
    for op in in_order(ops):
        if op.kind is Kind.DATA and not op.reads and len(op.outputs) == 1 and (version := op.outputs[0].version):
            older = not op.code and version.length > MAX_CONSTANT_ELEMENTS
            if version.dtype.is_floating_point and (op.weight or older):
                yield version


def _link_casts(copies: list[Version], sources: list[Version]) -> None:
    """Rewrites each of `copies` that equals a cast of one of `sources` as that cast."""
    starts = {source: _first_values(source) for source in sources} if copies else {}
    for dtype in {copy.dtype for copy in copies}:
        by_first_values: dict[object, list[Version]] = {}
        for source, start in starts.items():
            if bits(source.dtype) >= bits(dtype):
                by_first_values.setdefault((source.length, *start.to(dtype).double().tolist()), []).append(source)
        for copy in (copy for copy in copies if copy.dtype == dtype):
            candidates = by_first_values.get((copy.length, *_first_values(copy).double().tolist()), ())
            if found := next((source for source in candidates if _is_cast(copy, source)), None):
                _rewrite_as_cast(copy, found)


def _first_values(version: Version) -> torch.Tensor:
    return (version.real if version.stored is None else version.stored)[:_FIRST_VALUES].cpu()


def _is_cast(copy: Version, source: Version) -> bool:
    return torch.equal(source.real.to(copy.dtype).view(torch.uint8), copy.real.view(torch.uint8))


def _rewrite_as_cast(copy: Version, source: Version) -> None:
    """Turns the op that made `copy` into a `_to_copy` of `source`."""
    op, (given, made) = copy.op, (Ref(v, v.dtype, (v.length,), (1,), 0) for v in (source, copy))
    op.arguments = {"self": given, "dtype": copy.dtype}
    op.kind, op.name, op.kernel = Kind.COMPUTED, "_to_copy", AtenKernel(torch.ops.aten._to_copy.default, op.arguments)
    op.reads, op.written, op.returned, op.weight, copy.before = [source], [], [made], True, None
    source.op.index = min(source.op.index, -1 - source.op.index)  # It must sort before all its readers.
