"""The record of a test's operators. Every write makes a new version of a storage, so the record never changes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any

import torch

from tolbot.shadow.tape.kernels.kernel import Kernel, Traits
from tolbot.shadow.tape.kernels.trace import Trace

_NO_TRAITS = Traits()


class Kind(Enum):
    COMPUTED = auto()  # By an operator that can be run again in float64.
    EMPTY = auto()
    DATA = auto()  # A literal, a random draw, a loaded file, or a tensor older than the test.
    OPAQUE = auto()  # Written where the dispatcher cannot see, or by an operator with no float64 form.


@dataclass(eq=False, slots=True)
class Version:
    """What a storage held between two writes."""

    op: "Op"
    # A flat copy on the CPU. Complex numbers are kept as pairs of reals.
    real: torch.Tensor
    # What the write started from, unless it replaced everything.
    before: "Version | None" = None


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
        return self.view(self.version.real) if self.version else torch.zeros(self.size, dtype=self.dtype)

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
    tf32: bool = False
    # It came from numpy before any tensor had gone there, so nothing on record went into it.
    imported: bool = False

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
    def inputs(self) -> list[Ref]:
        return [ref for ref in refs_in(self.arguments.values()) if ref.version]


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
