"""The tape's data structures. Every write makes a new version of a storage, so recorded values never change."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch

from tolbot.shadow.tape.tf32 import MatmulKind, ReducedPrecision
from tolbot.shadow.tape.trace import Trace, TraceOptions

# A file's path, and a line's number in it.
Line = tuple[str, int]


class Traits(NamedTuple):
    """The numerical properties that a kernel declares. Other code goes by these, never by the kernel's name."""

    # It only moves values and computes nothing, though a cast may round them.
    moves: bool = False
    casts: bool = False
    # Each element of its result comes from the elements at the same place in its broadcast operands.
    pointwise: bool = False
    # Its results may be integers, such as positions, that their floating-point dtype rounds.
    may_round_integers: bool = False
    # Every implementation rounds its result correctly, and only once.
    correctly_rounded: bool = False
    # Its results are discrete decisions, like a mask or an index, even if their dtype is floating-point.
    discrete: bool = False
    # It wraps around. The modulus is the named argument, or 1 if the name is empty.
    modulus: str | None = None
    # It applies a threshold internally, to the named argument.
    gate: str | None = None
    # It may return any of several right answers, such as either sign of an eigenvector.
    ambiguous: bool = False
    # Correct implementations keep intermediate values in the operands' own precision.
    rounds_inside: bool = False
    # It is a periodic function, such as a sine.
    periodic: bool = False
    # It may be one addition of a running sum.
    adds: bool = False
    # It solves or factorises. Even a stable method is exact only for an operand that is off by a few roundings.
    solves: bool = False
    # The kind of matmul or convolution that it is or contains. TF32 and HF32 may apply to it.
    matmul_kind: MatmulKind | None = None
    # The arguments that TF32 and HF32 truncate, if it is a single matmul or convolution.
    multiplicands: tuple[str, ...] = ()


class Kernel(Protocol):
    """What a taped operator computes, in a form that can be re-executed in float64."""

    name: str
    traits: Traits

    @property
    def trace(self) -> Trace | None:
        """Returns its inner steps if it is a Triton launch or a compiled graph, and otherwise None.

        Raises `NoFloat64Error` if the steps can't be traced.
        """

    @property
    def caveat(self) -> str | None:
        """Returns a reason why its real result may be wrong although its source code is right, if there is one."""

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        """Runs the kernel on float64 arguments. It returns and writes the same tensors as the real call did."""

    def inner_ulps(self, op: "Op", output: "Ref") -> float:
        """Returns how many ULPs of its working precision a correct implementation may lose per output element."""


_NO_TRAITS, _NOT_REDUCED = Traits(), ReducedPrecision()
# From this many elements up, small views of a storage are saved separately instead of copying all of it.
_MIN_LENGTH_FOR_SMALL_VIEWS = 1 << 14


class Kind(Enum):
    """Where an operator's outputs come from."""

    COMPUTED = auto()  # Computed by an operator that can be re-executed in float64.
    EMPTY = auto()  # Uninitialised memory, as from `torch.empty`.
    DATA = auto()  # A literal, a random draw, a loaded file, or a tensor older than the test.
    OPAQUE = auto()  # Written where the dispatcher cannot see, or by an operator with no float64 implementation.


@dataclass(eq=False, slots=True)
class Version:
    """The contents of a storage between two writes. Complex numbers are kept as pairs of reals."""

    op: "Op"
    dtype: torch.dtype
    length: int
    # The whole storage, flat. With neither this nor patches, it is uninitialised, as from `torch.empty`.
    stored: torch.Tensor | None
    # The version that the write modified, or None if the write replaced everything.
    before: "Version | None" = None
    # The views that changed, if the write was to a small part of the storage. Such a version passes its `stored` buffer
    # on to the next version, unless it is `pinned`.
    patches: list["Ref"] = field(default_factory=list)
    pinned: bool = False
    # The values of its patches and of other small views that were read, keyed by `Ref.geometry`.
    saved_views: dict[object, torch.Tensor] = field(default_factory=dict)
    is_read: bool = False

    @classmethod
    def of(cls, op: "Op", flat: torch.Tensor, before: "Version | None" = None) -> "Version":
        return cls(op, flat.dtype, len(flat), flat, before)

    @property
    def real(self) -> torch.Tensor:
        """Returns the values that the test really had, flat and on the CPU. The caller must not write to them."""
        if self.stored is not None:
            return self.stored.cpu()
        version, patches = self, list[Ref]()
        while version.stored is None and version.patches and version.before:
            patches += reversed(version.patches)
            version = version.before
        if version.stored is None:
            flat = torch.full(
                (self.length,), math.nan if self.dtype.is_floating_point else 0, dtype=self.dtype, device="cpu"
            )
        else:
            flat = version.stored.to("cpu", copy=True)
        for patch in reversed(patches):
            patch.view(flat).copy_(patch.real)
        return flat


@dataclass(frozen=True, eq=False, slots=True)
class Ref:
    """A tensor on the tape: a strided view of a version. If `version` is None, only its shape matters."""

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
        """Returns this view of `flat`, which holds the values of a whole storage, in any precision."""
        if self.dtype.is_complex:
            flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
        tensor = flat.as_strided(self.size, self.stride, self.offset)
        tensor = tensor.conj() if self.conjugate else tensor
        return tensor._neg_view() if self.negative else tensor

    @property
    def real(self) -> torch.Tensor:
        """Returns the values that the test really had, on the CPU, or zeros if there is no version."""
        if not self.version:
            return torch.zeros(self.size, dtype=self.dtype)
        saved = self.version.saved_views.get(self.geometry) if self.version.saved_views else None
        return self.view(self.version.real) if saved is None else saved

    @property
    def geometry(self) -> object:
        """Returns a hashable key for how it views its storage: every field but `version` and `number`."""
        return self.dtype, self.size, self.stride, self.offset, self.conjugate, self.negative

    @property
    def is_small_view(self) -> bool:
        """Returns whether it covers at most an eighth of a large storage."""
        return self.version is not None and self.version.length >= max(
            8 * math.prod(self.size), _MIN_LENGTH_FOR_SMALL_VIEWS
        )

    @property
    def inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


@dataclass(eq=False, slots=True)
class Op:
    """One entry on the tape: an operator call, or a source of values that no operator computed."""

    index: int
    kind: Kind
    name: str
    # None for data, and for writes that no operator made.
    kernel: Kernel | None = None
    # Keyed by the schema's names, with a `Ref` for each tensor. A written tensor refers to its new version.
    arguments: dict[str, Any] = field(default_factory=dict)
    reads: list[Version] = field(default_factory=list)
    written: list[Ref] = field(default_factory=list)
    # One for each tensor returned; None where that is a view of an argument.
    returned: list[Ref | None] = field(default_factory=list)
    # The function and line of the nearest stack frame outside PyTorch.
    code: CodeType | None = None
    line: int = 0
    # The offset of that frame's running instruction, which tells the operations on one line apart.
    instruction: int = 0
    # If that frame is an installed package's: the nearest line outside it, which called the package.
    project_call: Line | None = None
    # The modules that were running: the outermost, and the innermost.
    modules: tuple[torch.nn.Module, torch.nn.Module] | None = None
    autocast: bool = False
    # In a backward pass: the sequence number of the running autograd node, which tells what forward call made it.
    autograd_node: int | None = None
    # For a built-in backward operator: the operator that made that node.
    forward: "Op | None" = None
    # The device type of its results, and the TF32 or HF32 flags in force there. `tf32` says whether those flags apply
    # to this operator's own matmuls or convolutions.
    device: str = "cpu"
    reduced_precision: ReducedPrecision = _NOT_REDUCED
    tf32: bool = False
    # It came from numpy before any tensor had been exported there, so it depends on nothing on the tape.
    independent_of_tape: bool = False
    # It made, cast or changed a parameter or a buffer of a module.
    weight: bool = False

    @property
    def traits(self) -> Traits:
        return self.kernel.traits if self.kernel else _NO_TRAITS

    @property
    def trace(self) -> Trace | None:
        """Returns the kernel's inner steps, if it has any. Use it only once the op check has run the operator."""
        return self.kernel.trace if self.kernel else None

    @property
    def place(self) -> Line | None:
        """Returns the line to show for it. A built-in backward operator has the line of its forward call."""
        op = self.forward or self
        return (op.code.co_filename, op.line) if op.code else None

    @property
    def backward(self) -> bool:
        return self.autograd_node is not None

    @property
    def is_arithmetic(self) -> bool:
        return self.kind is Kind.COMPUTED and not self.traits.moves

    @property
    def is_earlier_data(self) -> bool:
        """Returns whether it stands for a tensor, other than a weight, that was made before the tape began."""
        return self.kind is Kind.DATA and not (self.code or self.weight)

    @property
    def outputs(self) -> list[Ref]:
        return [*self.written, *filter(None, self.returned)]

    @property
    def output_versions(self) -> list[Version]:
        """Returns the versions that its outputs are views of, each once."""
        return list(dict.fromkeys(ref.version for ref in self.outputs if ref.version))

    @property
    def inputs(self) -> list[Ref]:
        return [ref for ref in refs_in(self.arguments.values()) if ref.version]


def map_arguments(function: Callable[[str, Any], Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with `function(name, value)` applied to each, or to each item of a list.

    The recursion is a separate function because a closure that called itself would keep its tensors alive until the
    next garbage collection.
    """
    return {name: _map_nested(function, name, value) for name, value in arguments.items()}


def _map_nested(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    return (
        [_map_nested(function, name, item) for item in value]
        if isinstance(value, list | tuple)
        else function(name, value)
    )


def refs_in(values: Iterable[Any]) -> Iterator[Ref]:
    """Yields every `Ref` among the values, including those in nested lists and tuples."""
    for value in values:
        if isinstance(value, Ref):
            yield value
        elif isinstance(value, list | tuple):
            yield from refs_in(value)


def ancestors(versions: Iterable[Version | None], stop: Iterable[Op] = ()) -> set[Op]:
    """Returns the operators that made these versions and all that they depend on, going no further back than `stop`."""
    found: set[Op] = set()
    boundary = set(stop)
    pending = [version.op for version in versions if version]
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            pending += () if op in boundary else (version.op for version in op.reads)
    return found


def descendants(ops: list[Op], sources: Iterable[Op]) -> list[Op]:
    """Returns those of `ops`, which must be in tape order, that are among `sources` or depend on them."""
    reached = set(sources)
    for op in ops:
        if any(version.op in reached for version in op.reads):
            reached.add(op)
    return [op for op in ops if op in reached]


def in_order(ops: Iterable[Op]) -> list[Op]:
    return sorted(ops, key=lambda op: op.index)
