"""What the record can't see of weights: that they were loaded, and that one side's are cast from the other's."""

from collections.abc import Iterator, Sequence
from itertools import permutations

import torch

from tolbot.numerics.thresholds import MOST_IN_A_CONSTANT
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, in_order
from tolbot.shadow.tape.storages import Storages, is_plain
from tolbot.tensors.dtypes import bits

# So many first values pick out a tensor's likely source.
_FIRST_VALUES = 16


def adopt(storages: Storages, operands: Sequence[Ref]) -> None:
    """Corrects the record behind a check's operands."""
    sides = [ancestors([ref.version]) for ref in operands]
    for model in {op.modules[0] for ops in sides for op in ops if op.modules}:
        for tensor in filter(is_plain, (*model.parameters(), *model.buffers())):
            _mark(storages.version(tensor))
    for mine, theirs in permutations(sides):
        _link(list(_roots(mine - theirs)), list(_roots(theirs)))


def _mark(version: Version | None) -> None:
    while version:
        op = version.op
        op.weight = True
        if op.kind is Kind.OPAQUE and not op.reads and not op.kernel:
            op.kind, op.name = Kind.DATA, "data"
        version = op.reads[-1] if op.traits.moves and op.reads else version.before


def _roots(ops: set[Op]) -> Iterator[Version]:
    """Data that was there before the test, or that a module holds."""
    for op in in_order(ops):
        if op.kind is Kind.DATA and not op.reads and len(op.outputs) == 1 and (version := op.outputs[0].version):
            older = not op.code and version.length > MOST_IN_A_CONSTANT
            if version.dtype.is_floating_point and (op.weight or older):
                yield version


def _link(copies: list[Version], sources: list[Version]) -> None:
    starts = {source: _start(source) for source in sources} if copies else {}
    for dtype in {copy.dtype for copy in copies}:
        likely: dict[object, list[Version]] = {}
        for source, start in starts.items():
            if bits(source.dtype) >= bits(dtype):
                likely.setdefault((source.length, *start.to(dtype).double().tolist()), []).append(source)
        for copy in (copy for copy in copies if copy.dtype == dtype):
            alike = likely.get((copy.length, *_start(copy).double().tolist()), ())
            if found := next((source for source in alike if _is_cast(copy, source)), None):
                _make_a_cast(copy, found)


def _start(version: Version) -> torch.Tensor:
    return (version.real if version.held is None else version.held)[:_FIRST_VALUES].cpu()


def _is_cast(copy: Version, source: Version) -> bool:
    return torch.equal(source.real.to(copy.dtype).view(torch.uint8), copy.real.view(torch.uint8))


def _make_a_cast(copy: Version, source: Version) -> None:
    op, (given, made) = copy.op, (Ref(v, v.dtype, (v.length,), (1,), 0) for v in (source, copy))
    op.arguments = {"self": given, "dtype": copy.dtype}
    op.kind, op.name, op.kernel = Kind.COMPUTED, "_to_copy", AtenKernel(torch.ops.aten._to_copy.default, op.arguments)
    op.reads, op.written, op.returned, op.weight, copy.before = [source], [], [made], True, None
    source.op.index = min(source.op.index, -1 - source.op.index)  # It comes before all that reads it.
