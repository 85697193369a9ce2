"""Finds a check's operands in the record, and which of the operators behind them only made its inputs."""

import re
from dataclasses import dataclass, replace

import torch

from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, ancestors, in_order
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.tensors.chunks import digest
from tolbot.tensors.dtypes import bits

_NAMED_LIKE_A_REFERENCE = re.compile(
    r"expect|(?<![a-z])ref(?![a-z])|reference|desired|golden|truth|baseline|(?<![a-z])want", re.I
)


@dataclass(eq=False)
class Side:
    text: str
    ref: Ref
    ops: set[Op]

    @classmethod
    def of(cls, text: str, ref: Ref) -> "Side":
        return cls(f"`{text}`", ref, ancestors([ref.version]))

    def computed_on(self) -> set[Op]:
        """The operators whose results go into arithmetic on this side."""
        return ancestors(version for op in self.ops if op.is_arithmetic for version in op.reads)

    def results(self) -> set[Op]:
        """The last arithmetic, after which its values are only moved or cast."""
        return {op for op in self.ops - self.computed_on() if op.is_arithmetic}

    @property
    def working_dtype(self) -> torch.dtype:
        """The result's dtype, looking back through final casts such as `.float()`."""
        dtype, version = self.ref.dtype, self.ref.version
        while version and version.op.traits.moves and version.op.reads:
            version = version.op.reads[-1]
            dtype = min(dtype, version.dtype, key=bits)
        return dtype


def reference_of(sides: list[Side]) -> Side:
    """Returns the side that messages call the reference. No offer depends on it.

    It is the one named like one, else the unquantized one, the host's, the wider, the plainer, the one computed in
    float64, or the second.
    """
    shared = sides[0].ops & sides[1].ops

    def likeness(side: Side) -> tuple[bool, bool, bool, int, bool, bool]:
        on_the_host = all(op.device == "cpu" for op in side.ops - shared if op.is_arithmetic or op.kind is Kind.OPAQUE)
        plain = not any(isinstance(op.kernel, TracedKernel) for op in side.ops - shared)
        unquantized = not any(map(_quantizes, side.ops - shared))
        named = bool(_NAMED_LIKE_A_REFERENCE.search(side.text))
        in_float64 = any(ref.dtype is torch.float64 for op in side.results() - shared for ref in op.outputs)
        return named, unquantized, on_the_host, bits(side.working_dtype), plain, in_float64

    return max(reversed(sides), key=likeness)


def _quantizes(op: Op) -> bool:
    return op.name == "round" or any(ref.dtype.itemsize == 1 and ref.dtype.is_signed for ref in op.outputs)


def shared_inputs(first: Side, second: Side) -> set[Op]:
    """What both sides consume is input data. So are equal tensors that each side made for itself."""
    own = first.ops - second.ops, second.ops - first.ops
    contents = [{op: _contents(op) for op in ops if op.kind in (Kind.DATA, Kind.OPAQUE)} for ops in own]
    twice = set(contents[0].values()) & set(contents[1].values())
    return (first.ops & second.ops) | {op for found in contents for op, key in found.items() if key in twice}


def are_numpy_inputs(side: Side, unseen: list[Op]) -> bool:
    """Whether these are arrays that the test made in numpy, and that the side computes on."""
    computed_on = side.computed_on()
    return bool(unseen) and all(op.imported and op in computed_on for op in unseen)


def handed_out(recording: TapeRecorder, sides: list[Side]) -> list[Ref]:
    """Returns results that left torch, and that neither go into a side nor are made of its result.

    A value from outside may be made of them.
    """
    known, results = sides[0].ops | sides[1].ops, sides[0].results() | sides[1].results()
    behind = ((ref, ancestors([ref.version])) for ref in recording.exits.refs)
    return [ref for ref, ops in behind if results.isdisjoint(ops) and any(op.is_arithmetic for op in ops - known)]


def likely_inputs(recording: TapeRecorder, visible: Side, dtype: torch.dtype) -> set[Op]:
    """What an opaque kernel of this precision was probably given, since its reads cannot be seen.

    That is whatever left for numpy, each first cast down to its precision, and each first cast up from it.
    """
    escaped = (ancestors([ref.version]) for ref in recording.exits.arrays)
    computed_on, results = visible.computed_on(), visible.results()
    inputs = {op for ops in escaped if results.isdisjoint(ops) for op in ops} & computed_on
    coarsest: dict[Op, int] = {}
    for op in in_order(visible.ops):
        before = min((coarsest[version.op] for version in op.reads), default=64)
        coarsest[op] = min(before, *(bits(ref.dtype) for ref in op.outputs), 64)
        if op.traits.casts and op in computed_on and not op.autocast and op.outputs:
            down = before > coarsest[op] >= bits(dtype)
            up = before == bits(dtype) < min(bits(op.outputs[0].dtype), bits(visible.ref.dtype))
            inputs |= {op} if down else ancestors(op.reads) if up and _reads_once(op, dtype) else set()
    return inputs


def _reads_once(cast: Op, dtype: torch.dtype) -> bool:
    """False where the value was wider before, as in a reference that imitates a kernel's rounding."""
    earlier = (op for op in ancestors(cast.reads) if op.traits.casts and op.outputs)
    return not any(
        bits(op.outputs[0].dtype) > bits(dtype) >= min(bits(r.dtype) for r in op.inputs) for op in earlier if op.inputs
    )


def _contents(op: Op) -> tuple[str, ...]:
    return tuple(digest(ref.version.real) for ref in op.outputs if ref.version)


def broadcast(ref: Ref, shape: tuple[int, ...]) -> Ref:
    padding = len(shape) - len(ref.size)
    steps = (step if size > 1 else 0 for size, step in zip(ref.size, ref.stride, strict=True))
    return ref if ref.size == shape else replace(ref, size=shape, stride=(0,) * padding + tuple(steps))
