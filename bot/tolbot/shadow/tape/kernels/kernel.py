"""What the shadow asks of a step of the tape."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from tolbot.numerics.thresholds import ULPS_OF_A_PROGRAM
from tolbot.shadow.tape.kernels.products import Products
from tolbot.shadow.tape.kernels.trace import Inside, NoTwinError, Trace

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


class TracedKernel(ABC):
    """A kernel that is traced when it is first needed."""

    name: str
    traits = Traits()

    @property
    def trace(self) -> Trace:
        if isinstance(self._traced, str):
            raise NoTwinError(self._traced)
        return self._traced

    @property
    def caveat(self) -> str | None:
        return None

    def inner_ulps(self, op: "Op", output: "Ref") -> float:
        return ULPS_OF_A_PROGRAM

    @cached_property
    def _traced(self) -> Trace | str:
        try:
            return self._follow()
        except NoTwinError as error:
            return str(error)
        except Exception as error:  # It runs the user's code, and private parts of a compiler.
            return f"following it failed ({type(error).__name__}: {str(error)[:120]})"

    @abstractmethod
    def _follow(self) -> Trace: ...
