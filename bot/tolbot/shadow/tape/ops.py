"""The record of a test's operators. Every write makes a new version of a storage, so the record never changes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch

from tolbot.shadow.tape.tf32 import Products, ReducedPrecision
from tolbot.shadow.tape.trace import Inside, Trace


class Traits(NamedTuple):
    """Declared by each kernel. Nothing outside it goes by its name."""

    # It moves values and computes nothing. A cast may round them.
    moves: bool = False
    casts: bool = False
    # Its results may be whole numbers, such as positions, that their dtype rounds.
    counts: bool = False
    # Every implementation rounds it correctly, once.
    basic: bool = False
    # Its results are decisions, like a mask or an index.
    steps: bool = False
    # It wraps around. The modulus is the named argument, or 1 if the name is empty.
    modulus: str | None = None
    # It decides inside, on the named argument.
    gate: str | None = None
    # It may return any of several right answers, such as either sign of an eigenvector.
    ambiguous: bool = False
    # Correct implementations keep intermediate values in the operands' own precision.
    rounds_inside: bool = False
    # It is a sine or the like.
    periodic: bool = False
    # It may be one turn of a running sum.
    adds: bool = False
    # It solves or factorises. Even a stable method answers for an operand that is a few roundings off.
    solves: bool = False
    # What it multiplies, itself or inside. TF32 and HF32 may be at work there.
    products: Products | None = None
    # The arguments that they cut short, if it is a single product.
    multiplicands: tuple[str, ...] = ()


class Kernel(Protocol):
    name: str
    traits: Traits

    @property
    def trace(self) -> Trace | None:
        """The steps inside it, if it is itself a program. Raises `NoTwinError` where they can't be followed."""

    @property
    def caveat(self) -> str | None:
        """Why its real result may be wrong through no fault of its source."""

    def in_float64(self, arguments: Mapping[str, Any], inside: Inside) -> Sequence[torch.Tensor | None]:
        """Returns what the real call returned, and writes into the arguments that it wrote into."""

    def inner_ulps(self, op: "Op", output: "Ref") -> float:
        """How many units of its working precision a correct implementation may lose on the way to an element."""


_NO_TRAITS, _NOT_REDUCED = Traits(), ReducedPrecision()
# A storage of this many elements is worth handling in parts.
_WORTH_PARTS = 1 << 14


class Kind(Enum):
    COMPUTED = auto()  # By an operator that can be run again in float64.
    EMPTY = auto()
    DATA = auto()  # A literal, a random draw, a loaded file, or a tensor older than the test.
    OPAQUE = auto()  # Written where the dispatcher cannot see, or by an operator with no float64 form.


@dataclass(eq=False, slots=True)
class Version:
    """What a storage held between two writes. Complex numbers are kept as pairs of reals."""

    op: "Op"
    dtype: torch.dtype
    length: int
    # All of it, flat. With neither this nor patches it is blank, as `torch.empty` gives it.
    held: torch.Tensor | None
    # What the write started from, unless it replaced everything.
    before: "Version | None" = None
    # For a write to a small part: what it changed. Such a version hands `held` on to the next, unless it is `pinned`.
    patches: list["Ref"] = field(default_factory=list)
    pinned: bool = False
    # The values of its patches, and of the other small parts that were read.
    parts: dict[object, torch.Tensor] = field(default_factory=dict)
    is_read: bool = False

    @classmethod
    def of(cls, op: "Op", flat: torch.Tensor, before: "Version | None" = None) -> "Version":
        return cls(op, flat.dtype, len(flat), flat, before)

    @property
    def real(self) -> torch.Tensor:
        """Flat, on the CPU. Not to be written to."""
        if self.held is not None:
            return self.held.cpu()
        version, patches = self, list[Ref]()
        while version.held is None and version.patches and version.before:
            patches += reversed(version.patches)
            version = version.before
        if version.held is None:
            flat = torch.full(
                (self.length,), math.nan if self.dtype.is_floating_point else 0, dtype=self.dtype, device="cpu"
            )
        else:
            flat = version.held.to("cpu", copy=True)
        for patch in reversed(patches):
            patch.view(flat).copy_(patch.real)
        return flat


@dataclass(frozen=True, eq=False, slots=True)
class Ref:
    """A tensor: a view of a version. With no version, only its shape matters."""

    version: Version | None
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conjugate: bool = False
    negative: bool = False
    # The operator received it as a Python number, from `.item()`.
    number: bool = False

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        if self.dtype.is_complex:
            flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
        tensor = flat.as_strided(self.size, self.stride, self.offset)
        tensor = tensor.conj() if self.conjugate else tensor
        return tensor._neg_view() if self.negative else tensor

    @property
    def real(self) -> torch.Tensor:
        if not self.version:
            return torch.zeros(self.size, dtype=self.dtype)
        part = self.version.parts.get(self.place) if self.version.parts else None
        return self.view(self.version.real) if part is None else part

    @property
    def place(self) -> object:
        return self.dtype, self.size, self.stride, self.offset, self.conjugate, self.negative

    @property
    def is_a_small_part(self) -> bool:
        return self.version is not None and self.version.length >= max(8 * math.prod(self.size), _WORTH_PARTS)

    @property
    def inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


@dataclass(eq=False, slots=True)
class Op:
    index: int
    kind: Kind
    name: str
    # None for data, and for writes that no operator made.
    kernel: Kernel | None = None
    # By the schema's names, with a `Ref` for each tensor. One that is written refers to its new version.
    arguments: dict[str, Any] = field(default_factory=dict)
    reads: list[Version] = field(default_factory=list)
    written: list[Ref] = field(default_factory=list)
    # One for each tensor returned; None where that is a view of an argument.
    returned: list[Ref | None] = field(default_factory=list)
    # The nearest frame outside PyTorch.
    code: CodeType | None = None
    line: int = 0
    # The modules that were running: the outermost, and the innermost.
    modules: tuple[torch.nn.Module, torch.nn.Module] | None = None
    autocast: bool = False
    backward: bool = False
    # Where its results lie, and what the flags allowed there. `tf32` if that reaches products of its own.
    device: str = "cpu"
    reduced: ReducedPrecision = _NOT_REDUCED
    tf32: bool = False
    # It came from numpy before any tensor had gone there, so nothing on record went into it.
    imported: bool = False
    # It made, cast or changed a parameter or a buffer of a module.
    weight: bool = False

    @property
    def traits(self) -> Traits:
        return self.kernel.traits if self.kernel else _NO_TRAITS

    @property
    def trace(self) -> Trace | None:
        """Only for an operator that vetting has seen run."""
        return self.kernel.trace if self.kernel else None

    @property
    def is_arithmetic(self) -> bool:
        return self.kind is Kind.COMPUTED and not self.traits.moves

    @property
    def outputs(self) -> list[Ref]:
        return [*self.written, *filter(None, self.returned)]

    @property
    def made(self) -> list[Version]:
        """The versions behind its outputs, each once."""
        return list(dict.fromkeys(ref.version for ref in self.outputs if ref.version))

    @property
    def inputs(self) -> list[Ref]:
        return [ref for ref in refs_in(self.arguments.values()) if ref.version]


def each(function: Callable[[str, Any], Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Applies a function to each argument's name and value, or to each item of a list.

    A closure that called itself for this would keep its tensors until the next garbage collection.
    """
    return {name: _each(function, name, value) for name, value in arguments.items()}


def _each(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    return [_each(function, name, item) for item in value] if isinstance(value, list | tuple) else function(name, value)


def refs_in(values: Iterable[Any]) -> Iterator[Ref]:
    for value in values:
        if isinstance(value, Ref):
            yield value
        elif isinstance(value, list | tuple):
            yield from refs_in(value)


def ancestors(versions: Iterable[Version | None], stop: Iterable[Op] = ()) -> set[Op]:
    """The operators that made these versions, and all that they read, without looking behind `stop`."""
    found: set[Op] = set()
    last = set(stop)
    pending = [version.op for version in versions if version]
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += () if op in last else (version.op for version in op.reads)
    return found


def descendants(ops: list[Op], sources: Iterable[Op]) -> list[Op]:
    """Those of `ops`, which are in order, that are among `sources` or depend on them."""
    reached = set(sources)
    for op in ops:
        if any(version.op in reached for version in op.reads):
            reached.add(op)
    return [op for op in ops if op in reached]


def in_order(ops: Iterable[Op]) -> list[Op]:
    return sorted(ops, key=lambda op: op.index)
