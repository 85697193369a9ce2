"""Turns the two values of an inequality into a comparison: an error against zero, under the limit as its tolerance."""

import ast
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any

import torch

from tolbot.capture.comparison import Comparison, WrittenBound
from tolbot.capture.sites.check_names import text_of
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.differences import Context, context_of, scope_of, uses_a_parameter
from tolbot.capture.sites.error_operands import Measure, measure_in
from tolbot.capture.sites.expressions import subtracted
from tolbot.capture.sites.inequalities import Inequality, bound_at
from tolbot.capture.sites.literals import span_of, table_behind
from tolbot.capture.sites.locate import Claim
from tolbot.capture.sites.syntax import ordered_sides
from tolbot.model.entries import Tolerance
from tolbot.model.spans import SourceSpan
from tolbot.numerics.formats import FORMATS
from tolbot.numerics.scales import ANGLE, COUNT, DECIBELS, MISSES, SHARE, Scale
from tolbot.tensors.conversion import as_tensor, dtype_name, is_numeric
from tolbot.tensors.internals.modes import number_of, unobserved
from tolbot.tensors.ratio import Ratio, quotient

# The side that is the smaller where the inequality is true, then the other.
Sides = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class _Read:
    bound: Inequality
    claim: Claim
    measure: Measure | None
    text: str
    may_be_negative: bool


_read: dict[object, _Read | None] = {None: None}
# Inequalities of a helper that is handed its figure. Each caller's is read apart.
_by_caller: set[ast.AST | None] = set()


def comparison_of(frame: FrameType, node: ast.AST | None, sides: Sides, origins: CodeKinds) -> Comparison | None:
    """None unless the inequality is a bound."""
    if not is_numeric(sides[0]) or not is_numeric(sides[1]) or (read := _read_once(node, frame)) is None:
        return None
    bound = read.bound
    figure, limit = sides[::-1] if bound.flipped else sides
    if not bound.tally and (isinstance(figure, int) or dtype_name(figure) not in FORMATS):
        return None
    try:
        comparison = (_of_floor if bound.is_floor else _of_ceiling)(read, figure, limit, frame, origins)
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
        return None
    if comparison:
        comparison.claim, comparison.sides = read.claim, (read.text, "0")
        comparison.frame, comparison.inequality = frame, (figure, limit)
    return comparison


def values_in(frame: FrameType, node: ast.Compare) -> Sides:
    """For an inequality between variables or numbers that doesn't run."""
    small, large = (_variable(side, frame) for side in ordered_sides(node) or ())
    return small, large


def on_trial(comparison: Comparison, tolerance: Tolerance, sides: Sides, less: Callable[..., Any]) -> Any:
    """What the inequality gives under another limit, spelled as an edit would spell it."""
    assert comparison.claim and comparison.bound
    if comparison.ratio:
        return (comparison.ratio.needed <= (tolerance.multiplier or 0.0)) != comparison.claim.negated
    if comparison.code.rtol:
        size = comparison.expected
        with unobserved():
            error, most = comparison.actual - size, tolerance.atol + tolerance.rtol * size
            return less(most, error) if comparison.claim.flipped else less(error, most)
    scale = comparison.bound.scale
    limit = float(scale.spell(tolerance.atol)) if scale else tolerance.atol
    return less(limit, sides[1]) if comparison.claim.flipped else less(sides[0], limit)


def _read_once(node: ast.AST | None, frame: FrameType) -> _Read | None:
    if node not in _read:
        read = _read[node] = _reading(node, frame, Context(scope_of(frame), frame.f_code.co_filename))
        if not (read and (read.bound.subtractions or read.bound.tally)) and any(
            map(uses_a_parameter, ordered_sides(node) or ())
        ):
            _by_caller.add(node)
    if node not in _by_caller or frame.f_back is None:
        return _read[node]
    key = node, frame.f_back.f_code, frame.f_back.f_lasti
    if key not in _read:
        _read[key] = _reading(node, frame, context_of(frame))
    return _read[key]


def _reading(node: ast.AST | None, frame: FrameType, context: Context) -> _Read | None:
    bound = bound_at(node, context)
    if bound is None:
        return None
    measure = None if bound.tally else measure_in(bound, context.scope)
    first = next(filter(None, bound.subtractions), None)
    operands = first.operands if first else measure.sides if measure else subtracted(bound.figure)
    claim = Claim(bound.node, bound.figure, bound.flipped, bound.negated, operands, bound.tally)
    may_be_negative = any(one and (one.signed or one.allowances) for one in bound.subtractions)
    return _Read(bound, claim, measure, text_of(bound.figure), may_be_negative)


def _of_ceiling(read: _Read, figure: Any, large: Any, frame: FrameType, origins: CodeKinds) -> Comparison | None:
    bound = read.bound
    if bound.tolerances and (elementwise := _with_rtol(read, figure, large, frame, origins)):
        return elementwise
    factor, offset = _value(bound.factor, frame), _value(bound.offset, frame) or 0.0
    error, limit, uniform = _tightest(figure, large, offset)
    # Rounding can take a cosine past one, and an `rtol` term can be more than the error.
    negative = read.may_be_negative and (error < 0 or bool(getattr(figure, "ndim", 0)))
    stands_for = _kind_of(figure) if negative else None
    if bound.tally or negative or (bound.scale is ANGLE and error < 0):
        figure = error = max(error, 0.0)
    if error < 0 or not limit >= 0:
        return None
    comparison = Comparison("bound", figure, 0.0, Tolerance(limit), governed=False, stands_for=stands_for)
    node, value, kind = bound.limit, limit, ""
    if bound.measured or not uniform:
        # Such a limit changes with the input, so its factor is the tolerance.
        _hold_against(comparison, error, max(limit - offset, 0.0) / (factor or 1.0), factor or 1.0, offset)
        node, value, kind = (
            (bound.factor, factor, "the factor ") if bound.factor and factor else (node, math.nan, "a factor on ")
        )
    scale = MISSES if bound.tally else bound.scale
    comparison.bound = _written(read, node, value, kind, scale, origins, frame)
    return comparison


def _with_rtol(read: _Read, figure: Any, large: Any, frame: FrameType, origins: CodeKinds) -> Comparison | None:
    """`error <= atol + rtol * size` is held as a comparator would be, between `size + error` and `size`."""
    assert read.bound.tolerances
    atol, rtol = (_setting(node, frame) for node in read.bound.tolerances)
    if not atol > 0 or not rtol >= 0:
        return None
    if getattr(figure, "ndim", 0) or getattr(large, "ndim", 0):
        with unobserved():
            error, limit = (as_tensor(side).cpu().double() for side in (figure, large))
            size: Any = (limit - atol).clamp(min=0) * (1 / rtol if rtol else 0.0)
            actual = size + error
    else:
        size = max(number_of(large) - atol, 0.0) / rtol if rtol else 0.0
        actual = size + number_of(figure)
    comparison = Comparison("bound", actual, size, Tolerance(atol, rtol), governed=False, stands_for=_kind_of(figure))
    comparison.bound = _written(read, read.bound.tolerances[0], atol, "", None, origins, frame)
    return comparison


def _kind_of(figure: Any) -> tuple[str, str | None]:
    with torch._C.DisableTorchFunction():
        is_on_a_device = isinstance(figure, torch.Tensor) and not figure.is_cpu
        return dtype_name(figure), figure.device.type if is_on_a_device else None


def _setting(node: ast.expr, frame: FrameType) -> float:
    value = looked_up(node, frame)
    return float(value) if isinstance(value, int | float) else math.nan


def looked_up(node: ast.expr, frame: FrameType) -> Any:
    """Returns the value of a number, a variable, or an attribute or item of one, if no code runs for it. Else None."""
    match node:
        case ast.Attribute(owner, name):
            found = looked_up(owner, frame)
            if name == "dtype" and is_numeric(found):
                with torch._C.DisableTorchFunction():
                    return getattr(found, name, None)
            return inspect.getattr_static(found, name, None)
        case ast.Subscript(table, key):
            found = looked_up(table, frame)
            with suppress(LookupError, TypeError):
                return found[looked_up(key, frame)] if type(found) in (dict, list, tuple) else None
    return _variable(node, frame) if isinstance(node, ast.Name | ast.Constant) else None


def _of_floor(read: _Read, figure: Any, small: Any, frame: FrameType, origins: CodeKinds) -> Comparison | None:
    """A floor is held as the error that it allows."""
    bound = read.bound
    lowest, floor = _extreme(figure, torch.min), _extreme(small, torch.max)
    is_a_share = floor <= 1 and dtype_name(figure) in FORMATS
    scale = (SHARE if is_a_share else COUNT) if bound.tally else bound.scale
    assert scale and scale.to_error
    error, limit = scale.to_error(lowest), scale.to_error(floor)
    if not 0 <= limit < math.inf:
        return None
    comparison = Comparison("bound", error, 0.0, Tolerance(limit), governed=False)
    comparison.bitwise = floor == math.inf and not bound.measured
    if bound.measured:
        # Decibels that are taken off another figure are a factor on its error.
        factor = 10 ** ((_value(bound.offset, frame) or 0.0) / 20) if scale is DECIBELS else 1.0
        _hold_against(comparison, error, limit / factor, factor, 0.0)
    value = math.nan if bound.measured else floor
    comparison.bound = _written(read, bound.limit, value, "", scale, origins, frame)
    return comparison


def _hold_against(comparison: Comparison, error: float, measured: float, factor: float, offset: float) -> None:
    measured = min(measured, sys.float_info.max)
    comparison.code, comparison.golden = Tolerance(multiplier=factor), 0.0
    comparison.ratio = Ratio(error, error, measured, measured, quotient(error - offset, measured))


def _tightest(small: Any, large: Any, offset: float) -> tuple[float, float, bool]:
    """The error and the limit where the error comes nearest to it, and whether all elements have that limit."""
    if not getattr(small, "ndim", 0) and not getattr(large, "ndim", 0):
        return number_of(small), large if type(large) is float else number_of(large), True
    with unobserved():
        sides = torch.broadcast_tensors(*(as_tensor(side).cpu().double() for side in (small, large)))
        errors, limits = (side.flatten() for side in sides)
        worst = int(((errors - offset) / (limits - offset)).nan_to_num(0.0, math.inf, -math.inf).argmax())
        return float(errors[worst]), float(limits[worst]), bool((limits == limits[0]).all())


def _extreme(value: Any, pick: Callable[[torch.Tensor], torch.Tensor]) -> float:
    if not getattr(value, "ndim", 0):
        return number_of(value)
    with unobserved():
        return float(pick(as_tensor(value)))


def _written(
    read: _Read, node: ast.expr, value: float, kind: str, scale: Scale | None, origins: CodeKinds, frame: FrameType
) -> WrittenBound:
    """`node` is what a person would edit."""
    words, span = _described(node, kind, origins, frame.f_code.co_filename)
    source = _item_in_use(node, frame) if isinstance(node, ast.Subscript) else node
    return WrittenBound(words, span, source, value, scale, read.bound.subtractions, read.measure)


@lru_cache(maxsize=4096)
def _described(node: ast.expr, kind: str, origins: CodeKinds, filename: str) -> tuple[str, SourceSpan]:
    span = span_of(node, filename, origins)
    return f"{kind}`{text_of(node)}` at {span.file}:{span.line}", span


def _item_in_use(lookup: ast.Subscript, frame: FrameType) -> ast.expr:
    """For `LIMITS[dtype]`: the item of the table that this key picks, since several may hold the same number."""
    table, live, key = table_behind(lookup), looked_up(lookup.value, frame), looked_up(lookup.slice, frame)
    if table is None or type(live) is not dict or len(live) != len(table.values):
        return lookup
    return next(
        (item for one, item in zip(live, table.values, strict=True) if type(one) is type(key) and one == key), lookup
    )


def _variable(node: ast.expr | None, frame: FrameType) -> Any:
    if isinstance(node, ast.Name):
        return scope_of(frame)(node.id)
    return getattr(node, "value", None)


def _value(node: ast.expr | None, frame: FrameType) -> float | None:
    value = node and _variable(node, frame)
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None
