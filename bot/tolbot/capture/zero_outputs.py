"""Computes the error that an all-zero output would have in a hand-written bound.

The bound's own comparison holds only the error, so the operands are looked up in the test's frame.
"""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch

from tolbot.capture.bound_values import static_value
from tolbot.capture.comparison import Comparison
from tolbot.capture.sites.differences import Subtraction
from tolbot.capture.sites.expressions import without_conversions
from tolbot.capture.sites.metric_operands import can_reevaluate
from tolbot.capture.sites.norms import Norm, norm_of
from tolbot.capture.sites.syntax import enclosing_function
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import Check, CheckKey
from tolbot.tensors.conversion import as_tensor, is_numeric
from tolbot.tensors.internals.modes import read_float, unobserved

_REFERENCE = re.compile(r"(?<![a-z])(ref(?![a-z])|reference|expect|gold|target|want|zero)", re.IGNORECASE)
# A loop is kept off the fast path for up to this many calls, while zeros would pass them all.
_MAX_CALLS = 32


class _NormOfOperands(NamedTuple):
    """A bound's metric, read as a norm of the difference of two operands."""

    norm: Norm
    # The reference, then the output: a literal's value, an expression to look up, or None.
    sides: tuple[Any, Any]


class ZeroOutputs:
    """A listener that computes `Stats.zeros_error` for one test's bounds. It must come after the test's recorder."""

    def __init__(self) -> None:
        self._errors: dict[CheckKey, float] = {}
        self._calls: Counter[CheckKey] = Counter()

    def __call__(self, outcome: Outcome) -> None:
        if not outcome.comparison.bound or (earlier := self._errors.get(key := outcome.key, 0.0)) == math.inf:
            return
        limit = outcome.comparison.code.atol
        self._errors[key] = max(earlier, _error_of_zeros(outcome.comparison, limit if outcome.passed else math.inf))
        self._calls[key] += 1
        if self._errors[key] < limit and self._calls[key] < _MAX_CALLS:
            outcome.loop = None

    def fill(self, checks: Iterable[Check]) -> None:
        """Sets `zeros_error` on each check. A loop gets its largest value, and only if every call was seen."""
        for check in checks if self._errors else ():
            if check.stats and self._calls[check.key] == check.calls and 0 < self._errors[check.key] < math.inf:
                check.stats.zeros_error = self._errors[check.key]


def _error_of_zeros(comparison: Comparison, enough: float) -> float:
    """Returns the value that the bound's metric would have for an all-zero output.

    Returns infinity if that is unknown, or if the first element alone shows that it exceeds `enough`.
    """
    bound, frame, claim = comparison.bound, comparison.frame, comparison.claim
    if not (bound and frame and claim) or bound.scale or comparison.ratio or comparison.code.rtol:
        return math.inf
    if (parsed := _parse_bound(bound.subtractions, claim.node)) is None:
        return math.inf
    norm, (reference, output) = parsed.norm, (_value(side, frame) for side in parsed.sides)
    known = [side for side in (reference, output) if side is not None]
    # A sum depends on the shape, which either side may set.
    if len(known) < (1 if norm.is_mean or norm.order == math.inf else 2):
        return math.inf
    with suppress(RuntimeError, TypeError, ValueError, IndexError, ArithmeticError), unobserved():
        first = known[0][(0,) * known[0].ndim] if getattr(known[0], "ndim", 0) else known[0]
        elements = max(math.prod(getattr(side, "shape", ())) for side in known)
        if norm.metric_value(abs(read_float(first)), elements) > enough:
            return math.inf
        values = as_tensor(known[0])
        size = torch.linalg.vector_norm(values.to(torch.promote_types(values.dtype, torch.float32)), norm.order)
        error = norm.metric_value(float(size) * (elements / values.numel()) ** (1 / norm.order), elements)
        # If the reference can't be read, the output replaces it, unless the reference may be zero.
        if error >= 0 and (reference is not None or error > 2 * float(as_tensor(comparison.actual).max())):
            return error
    return math.inf


@lru_cache(maxsize=4096)
def _parse_bound(subtractions: tuple[Subtraction | None, ...], bound: ast.AST) -> _NormOfOperands | None:
    """Reads a bound as a norm of `output - reference`, or returns None if it is anything else."""
    if len(subtractions) != 1 or not subtractions[0] or not (norm := norm_of(subtractions[0])):
        return None

    def looks_like_reference(operand: ast.expr) -> tuple[bool, bool]:
        return _literal(operand) is not None, _REFERENCE.search(ast.unparse(operand)) is not None

    def side(operand: ast.expr) -> Any:
        if (literal := _literal(operand)) is not None:
            return literal
        is_readable = enclosing_function(operand) is enclosing_function(bound) and can_reevaluate(operand, bound)
        return without_conversions(operand) if is_readable else None

    # If nothing distinguishes them, the second is the reference, as for a comparator.
    output, reference = sorted(subtractions[0].operands, key=looks_like_reference)
    return _NormOfOperands(norm, (side(reference), side(output)))


def _literal(operand: ast.expr) -> Any:
    with suppress(ValueError, TypeError):
        value = ast.literal_eval(without_conversions(operand))
        with unobserved():
            return torch.tensor(value, dtype=torch.float64, device="cpu") if isinstance(value, list) else value
    return None


def _value(side: Any, frame: FrameType) -> Any:
    """Returns an operand's value, or None unless it is a number, an array or a plain tensor."""
    value = static_value(side, frame) if isinstance(side, ast.expr) else side
    # Operations on a subclass can have side effects, as on a tensor that is sharded across ranks.
    is_a_subclass = isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)
    return value if is_numeric(value) and not is_a_subclass else None
