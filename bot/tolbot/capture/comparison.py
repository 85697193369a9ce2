"""One call of a comparator, in the same terms for all of them."""

import ast
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from tolbot.capture.sites.arguments import Parameters
from tolbot.capture.sites.differences import Subtraction
from tolbot.capture.sites.error_operands import Measure
from tolbot.capture.sites.locate import Claim
from tolbot.model.entries import Tolerance
from tolbot.model.spans import SourceSpan
from tolbot.numerics.formats import FORMATS
from tolbot.numerics.scales import Scale
from tolbot.tensors.conversion import dtype_name
from tolbot.tensors.ratio import Ratio


class WrittenBound(NamedTuple):
    """What the source says of a bound written by hand. Its comparison holds the error against zero."""

    # The limit or its factor, in words and as a place, then as an expression with its value. NaN is unknown.
    words: str
    limit: SourceSpan
    expression: ast.expr
    value: float
    scale: Scale | None
    subtractions: tuple[Subtraction | None, ...]
    measure: Measure | None


@dataclass(slots=True)
class Comparison:
    comparator: str
    # Tensors, numpy arrays or numbers.
    actual: Any
    expected: Any
    code: Tolerance
    # The comparator's name if it returns its verdict; None if it raises.
    returns: str | None = None
    equal_nan: bool = False
    # The path to the operands inside a container.
    item: tuple[object, ...] = ()
    # False where entries must not reach it.
    governed: bool = True
    # Set where the operands differ in shape, dtype or indices, which no tolerance can mend.
    mismatch: str | None = None
    # The comparator takes no tolerance at all.
    bitwise: bool = False
    # Under the ratio rule: the float64 result, and the errors of both operands against it.
    golden: Any = None
    ratio: Ratio | None = None
    # What to call the operands, where they are not the call's first two arguments in that order.
    sides: tuple[str, str] | None = None
    swapped: bool = False
    bound: WrittenBound | None = None
    # For a bound: its figure and its limit, as the test has them.
    inequality: tuple[Any, Any] | None = None
    # Where the operands were worked out from a figure: that figure's dtype, and its device unless it is the CPU.
    stands_for: tuple[str, str | None] | None = None
    claim: Claim | None = None
    frame: FrameType | None = None
    # Where a project's own comparator takes its tolerance.
    parameters: Parameters | None = None
    # What its mismatches are counted by, where it failed by a rule that is stricter than `code`.
    failed_by: Tolerance | None = None

    @property
    def dtype(self) -> str | None:
        """The least precise floating-point dtype of the operands."""
        return _least_precise(
            self.stands_for[0] if self.stands_for else dtype_name(self.actual), dtype_name(self.expected)
        )

    @property
    def inexact(self) -> bool:
        """Whether a tolerance has a meaning here. PyTorch compares float8 bit for bit."""
        return _are_inexact(dtype_name(self.actual), dtype_name(self.expected))


@cache
def _least_precise(*names: str) -> str | None:
    return min((name for name in names if name in FORMATS), key=lambda name: FORMATS[name].bits, default=None)


@cache
def _are_inexact(*names: str) -> bool:
    return _least_precise(*names) is not None and not any(name.startswith(("float8", "float4", "q")) for name in names)
