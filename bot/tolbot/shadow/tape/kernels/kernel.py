"""What the shadow asks of a step of the tape."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

if TYPE_CHECKING:
    from tolbot.shadow.tape.ops import Op, Ref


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
    # The arguments that TF32 and HF32 cut short.
    multiplicands: tuple[str, ...] = ()


class Kernel(Protocol):
    name: str
    traits: Traits

    def in_float64(self, arguments: Mapping[str, Any]) -> Sequence[torch.Tensor | None]:
        """Returns what the real call returned, and writes into the arguments that it wrote into."""

    def inner_ulps(self, op: "Op", output: "Ref") -> float:
        """How many units of its working precision a correct implementation may lose on the way to an element."""
