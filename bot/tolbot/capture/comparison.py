"""One call of a comparator, described in the same terms for all comparators."""

import ast
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from tolbot.capture.sites.arguments import Parameters
from tolbot.capture.sites.differences import Subtraction
from tolbot.capture.sites.locate import Claim
from tolbot.capture.sites.metric_operands import MetricOperands
from tolbot.model.entries import Tolerance
from tolbot.model.scores import Score
from tolbot.model.spans import SourceSpan
from tolbot.numerics.formats import FORMATS
from tolbot.numerics.scales import Scale
from tolbot.tensors.conversion import dtype_name
from tolbot.tensors.ratio import Ratio


class WrittenBound(NamedTuple):
    """What the source says about a hand-written bound, such as `err.max() < tol`.

    Its `Comparison` compares the error with zero.
    """

    # The limit, or the factor in it: its description, its location, its expression, and its value (NaN if unknown).
    description: str
    limit: SourceSpan
    expression: ast.expr
    value: float
    scale: Scale | None
    subtractions: tuple[Subtraction | None, ...]
    metric_operands: MetricOperands | None


@dataclass(slots=True)
class Comparison:
    """One call of a comparator: its operands, and in `code` the tolerance that the test code gave it."""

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
    # False if entries of tolerances.json must not apply to it.
    governed: bool = True
    # How the operands differ in shape, dtype or indices, if they do. No tolerance can fix that.
    mismatch: str | None = None
    # The comparator takes no tolerance at all.
    bitwise: bool = False
    # Under the ratio rule: the float64 result, and the errors of both operands against it.
    golden: Any = None
    ratio: Ratio | None = None
    # What to call the operands, if they are not the call's first two arguments in that order.
    sides: tuple[str, str] | None = None
    swapped: bool = False
    bound: WrittenBound | None = None
    # For a bound: the values of its error metric and its limit, as the test computed them.
    metric_and_limit: tuple[Any, Any] | None = None
    # If the operands were derived from a bound's metric: that metric's dtype, and its device (None for the CPU).
    metric_dtype_device: tuple[str, str | None] | None = None
    claim: Claim | None = None
    # For an inequality that is no bound: the score, and the expression and value of the number to edit.
    score: tuple[Score, tuple[ast.expr, float]] | None = None
    frame: FrameType | None = None
    # The parameters through which a project's own comparator takes its tolerance.
    parameters: Parameters | None = None
    # For `==`: the operands as the test gave them, which may be nested lists.
    written: tuple[Any, Any] | None = None
    # The tolerance to count mismatched elements with, if it failed by a rule that is stricter than `code`.
    mismatch_tolerance: Tolerance | None = None

    @property
    def dtype(self) -> str | None:
        """The least precise floating-point dtype of the operands."""
        return _least_precise(
            self.metric_dtype_device[0] if self.metric_dtype_device else dtype_name(self.actual),
            dtype_name(self.expected),
        )

    @property
    def inexact(self) -> bool:
        """Whether a tolerance applies to these dtypes. It doesn't to float8, which PyTorch compares bit for bit."""
        return _are_inexact(dtype_name(self.actual), dtype_name(self.expected))


@cache
def _least_precise(*names: str) -> str | None:
    return min((name for name in names if name in FORMATS), key=lambda name: FORMATS[name].bits, default=None)


@cache
def _are_inexact(*names: str) -> bool:
    return _least_precise(*names) is not None and not any(name.startswith(("float8", "float4", "q")) for name in names)
