"""The float64 steps behind a check, summarised so that two versions of the code can be compared without torch."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from tolbot.model.checks import CheckKey
from tolbot.model.entries import Tolerance


class Signature(NamedTuple):
    """A tensor's element count, its 2-norm, and its dot products with two fixed random vectors.

    The dot products of two tensors differ by about the 2-norm of their difference.
    """

    elements: int
    norm: float
    first: float
    second: float

    def distance(self, other: "Signature") -> float:
        if self.elements != other.elements:
            return float("inf")
        return max(abs(a - b) for a, b in zip(self[1:], other[1:], strict=True))


class Source(Enum):
    """Where a step's values come from."""

    ARITHMETIC = auto()
    MOVE = auto()
    DATA = auto()
    # It can't run in float64, so its values keep their rounding.
    OPAQUE = auto()
    # Opaque too: numpy or Python computed it.
    IMPORTED = auto()


class Step(Struct, kw_only=True, gc=False):
    """One result of an operator, or of a step inside a traced kernel."""

    name: str
    source: Source
    # The operator's index on the tape.
    time: int
    # Indices of the steps that it reads.
    reads: list[int]
    # None for a step with no values of its own, such as a store.
    signature: Signature | None = None
    # Inside a kernel: the signature of all results of this part of its line, which no block size alters, and how many.
    total: Signature | None = None
    tiles: int = 0
    # The 2-norm of the real values minus those in float64, and the significand bits of the real ones.
    error: float = 0.0
    bits: int = 64
    # Where the real values are in float64 too: an estimate of the float64 run's own error.
    float64_error: float = 0.0
    # Its values are so plain, such as zeros or a few indices, that another step may have them by chance.
    is_trivial: bool = False
    # It is a small constant that was rounded when it was made.
    is_rounded_constant: bool = False
    # The Python numbers that it uses, those of them that may have been rounded, and to how many bits.
    numbers: tuple[float, ...] = ()
    rounded_numbers: tuple[float, ...] = ()
    rounded_to: int = 24
    file: str = ""
    line: int = 0
    module: str | None = None
    # Its line only calls one of PyTorch's layers, which was set up elsewhere.
    is_in_a_layer: bool = False
    # For a step of a backward pass: the sequence number of its autograd node.
    autograd_node: int | None = None


# The number of a check's call, how many differences that call measures, the number of one, and that of its operand.
Position = tuple[int, int, int, int]


class Result(NamedTuple):
    """One operand of one call of a check."""

    position: Position
    # Its last step. The signature weighs each element as the check's tolerance does.
    step: int
    # The greatest absolute error against float64.
    worst_error: float
    # It is typed into test code, or loaded from a file.
    is_stored: bool
    # No operator computed it: it is stored, an input, or the zero of a bound that could not be followed.
    is_data: bool


class Computation(Struct):
    """The steps behind the operands of one check, in the order in which they ran."""

    steps: list[Step]
    results: list[Result]

    def behind(self, indices: Iterable[int]) -> set[int]:
        """Returns these steps and all that lead to them. There may be others, which the check doesn't need."""
        found = set(indices)
        pending = list(found)
        while pending:
            fresh = set(self.steps[pending.pop()].reads) - found
            found |= fresh
            pending += fresh
        return found


class Value(NamedTuple):
    """What a statement assigned, returned, passed or decided."""

    # Its shapes, and all of it that is not floating-point.
    text: str
    # Its floating-point parts, each with its significand bits.
    parts: tuple[tuple[Signature, int], ...]
    # The tape index of each operator that made a tensor in it.
    made_at: tuple[int, ...]
    # The statement wrote it in place, so other names for that tensor changed too.
    in_place: bool


class Execution(Struct, gc=False):
    """One execution of a changed statement, from one tape index to another."""

    statement: int
    start: int
    end: int
    # The sequence numbers of the autograd nodes that it made.
    autograd_nodes: range
    values: dict[str, Value]


class WatchedStatement(NamedTuple):
    """A changed statement, without its body."""

    id: int
    lines: range
    # The variables and attributes that it assigns.
    targets: tuple[str, ...]
    # For a branch or a loop: the lines of its body.
    body: range | None
    # It is a function's header, which counts as running when the function is called.
    is_header: bool


class StepsRequest(Struct):
    """A request for the steps behind some checks."""

    # Each with the tolerance by which both versions weigh the elements of its operands.
    checks: dict[CheckKey, Tolerance]
    # By each file's real path.
    statements: dict[str, list[WatchedStatement]]


class StepsAnswer(Struct):
    """The steps behind each check that was reached, or a clause that says why they are unknown."""

    computations: dict[CheckKey, Computation | str]
    executions: list[Execution]
    # The real path of each imported module.
    modules: set[str]
