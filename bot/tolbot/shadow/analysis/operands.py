"""The two sides of a check on the tape, and which of the operators behind them only made its inputs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, ancestors, in_order
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.shadow.tape.storages import REINTERPRETED
from tolbot.tensors.chunks import digest
from tolbot.tensors.dtypes import bits

_NAMED_LIKE_A_REFERENCE = re.compile(
    r"expect|(?<![a-z])ref(?![a-z])|reference|desired|golden|truth|baseline|(?<![a-z])want", re.I
)


@dataclass(eq=False)
class Side:
    """One operand of a check: its source text, its tensor, and all the operators behind it."""

    text: str
    ref: Ref
    ops: set[Op]

    @classmethod
    def of(cls, text: str, ref: Ref) -> "Side":
        return cls(f"`{text}`", ref, ancestors([ref.version]))

    def computed_on(self) -> set[Op]:
        """Returns the operators whose results go into arithmetic on this side."""
        return ancestors(version for op in self.ops if op.is_arithmetic for version in op.reads)

    def results(self) -> set[Op]:
        """Returns the last arithmetic operators, after which the side's values are only moved or cast."""
        return {op for op in self.ops - self.computed_on() if op.is_arithmetic}

    @property
    def working_dtype(self) -> torch.dtype:
        """Returns the result's narrowest dtype, looking back through final casts such as `.float()`."""
        dtype, version = self.ref.dtype, self.ref.version
        while version and version.op.traits.moves and version.op.reads:
            version = version.op.reads[-1]
            dtype = min(dtype, version.dtype, key=bits)
        return dtype


def reference_of(sides: list[Side]) -> Side:
    """Returns the side that messages call the reference. No offer depends on it.

    It is the one named like a reference, else the unquantized one, the CPU's, the wider, the one without traced
    kernels, the one computed in float64, or the second.
    """
    shared = sides[0].ops & sides[1].ops

    def preference(side: Side) -> tuple[bool, bool, bool, int, bool, bool]:
        on_the_host = all(op.device == "cpu" for op in side.ops - shared if op.is_arithmetic or op.kind is Kind.OPAQUE)
        plain = not any(isinstance(op.kernel, TracedKernel) for op in side.ops - shared)
        unquantized = not any(map(_quantizes, side.ops - shared))
        named = bool(_NAMED_LIKE_A_REFERENCE.search(side.text))
        in_float64 = any(ref.dtype is torch.float64 for op in side.results() - shared for ref in op.outputs)
        return named, unquantized, on_the_host, bits(side.working_dtype), plain, in_float64

    return max(reversed(sides), key=preference)


def _quantizes(op: Op) -> bool:
    return op.name == "round" or any(ref.dtype.itemsize == 1 and ref.dtype.is_signed for ref in op.outputs)


def shared_inputs(first: Side, second: Side) -> set[Op]:
    """Returns the operators that count as input data: those behind both sides, and equal tensors that each made.

    So do views of them as another dtype, which round nothing.
    """
    own = first.ops - second.ops, second.ops - first.ops
    contents = [{op: _content_hashes(op) for op in ops if op.kind in (Kind.DATA, Kind.OPAQUE)} for ops in own]
    twice = set(contents[0].values()) & set(contents[1].values())
    inputs = (first.ops & second.ops) | {op for found in contents for op, key in found.items() if key in twice}
    for op in in_order(op for op in own[0] | own[1] if op.name == REINTERPRETED):
        inputs |= {op} if _has_only_bits_of(inputs, op) else set()
    return inputs


def _has_only_bits_of(inputs: set[Op], view: Op) -> bool:
    """Returns whether a view holds the inputs' bits, copied or unpacked from integers, and no result of rounding."""
    behind = ancestors(view.reads, inputs)
    between, given = behind - inputs, behind & inputs
    opaque = {op for op in between if op.kind is Kind.OPAQUE or isinstance(op.kernel, TracedKernel)}
    copied = all(op.kind is Kind.COMPUTED and op.traits.moves and not op.traits.casts for op in between)
    # Arithmetic on the bits of a float may round it.
    unpacked = all(
        not any(ref.inexact for ref in op.outputs) and op.name != REINTERPRETED and op not in opaque for op in behind
    )
    return bool(given) and (copied or unpacked)


def are_numpy_inputs(side: Side, opaque: list[Op]) -> bool:
    """Returns whether these opaque values are arrays that the test made in numpy, and that the side computes on."""
    computed_on = side.computed_on()
    return bool(opaque) and all(op.independent_of_tape and op in computed_on for op in opaque)


def unused_exports(recording: TapeRecorder, sides: list[Side]) -> list[Ref]:
    """Returns the results that were exported from torch, and that neither go into a side nor come from its result.

    An imported value may have been computed from them.
    """
    known, results = sides[0].ops | sides[1].ops, sides[0].results() | sides[1].results()
    behind = ((ref, ancestors([ref.version])) for ref in recording.exported.refs)
    return [ref for ref, ops in behind if results.isdisjoint(ops) and any(op.is_arithmetic for op in ops - known)]


def likely_inputs(recording: TapeRecorder, visible: Side, dtype: torch.dtype) -> set[Op]:
    """Guesses the inputs of an opaque kernel of this dtype, since its reads cannot be seen.

    They are whatever was exported to numpy, each first downcast to its precision, and what each first upcast from it
    read.
    """
    exported = (ancestors([ref.version]) for ref in recording.exported.arrays)
    computed_on, results = visible.computed_on(), visible.results()
    inputs = {op for ops in exported if results.isdisjoint(ops) for op in ops} & computed_on
    for op, before, after in _explicit_casts(visible, computed_on):
        down = before > after >= bits(dtype)
        up = before == bits(dtype) < min(bits(op.outputs[0].dtype), bits(visible.ref.dtype))
        inputs |= {op} if down else ancestors(op.reads) if up and _is_first_upcast(op, dtype) else set()
    return inputs


def first_downcasts(side: Side) -> set[Op]:
    """Returns the casts that first narrow what a side goes on to compute with: its inputs and its weights."""
    return {op for op, before, after in _explicit_casts(side, side.computed_on()) if before > after}


def _explicit_casts(side: Side, computed_on: set[Op]) -> Iterator[tuple[Op, int, int]]:
    """Yields each cast outside autocast that is computed on, with its value's fewest bits so far, before and after."""
    coarsest: dict[Op, int] = {}
    for op in in_order(side.ops):
        before = min((coarsest.get(version.op, 64) for version in op.reads), default=64)
        coarsest[op] = min(before, *(bits(ref.dtype) for ref in op.outputs), 64)
        if op.traits.casts and op in computed_on and not op.autocast and op.outputs:
            yield op, before, coarsest[op]


def _is_first_upcast(cast: Op, dtype: torch.dtype) -> bool:
    """Returns False if the value was already upcast earlier, as in a reference that imitates a kernel's rounding."""
    earlier = (op for op in ancestors(cast.reads) if op.traits.casts and op.outputs)
    return not any(
        bits(op.outputs[0].dtype) > bits(dtype) >= min(bits(r.dtype) for r in op.inputs) for op in earlier if op.inputs
    )


def _content_hashes(op: Op) -> tuple[str, ...]:
    return tuple(digest(ref.version.real) for ref in op.outputs if ref.version)


def broadcast(ref: Ref, shape: tuple[int, ...]) -> Ref:
    padding = len(shape) - len(ref.size)
    steps = (step if size > 1 else 0 for size, step in zip(ref.size, ref.stride, strict=True))
    return ref if ref.size == shape else replace(ref, size=shape, stride=(0,) * padding + tuple(steps))
