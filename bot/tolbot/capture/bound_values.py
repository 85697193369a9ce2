"""Turns the two values of an inequality into a comparison of an error with zero, whose tolerance is the limit."""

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
from tolbot.capture.sites.expressions import subtraction_operands
from tolbot.capture.sites.inequalities import Inequality, bound_at
from tolbot.capture.sites.literals import dict_literal_behind, span_of
from tolbot.capture.sites.locate import Claim
from tolbot.capture.sites.metric_operands import MetricOperands, find_metric_operands
from tolbot.capture.sites.syntax import ordered_sides
from tolbot.model.entries import Tolerance
from tolbot.model.spans import SourceSpan
from tolbot.numerics.formats import FORMATS
from tolbot.numerics.scales import ANGLE, COUNT, DECIBELS, MISSES, SHARE, Scale
from tolbot.tensors.conversion import as_tensor, dtype_name, is_numeric
from tolbot.tensors.internals.modes import read_float, unobserved
from tolbot.tensors.ratio import Ratio, quotient

# The two values of an inequality, ordered so that it reads `first < second`.
Sides = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class _ParsedBound:
    """What the source says about one bound. It is parsed once and cached."""

    bound: Inequality
    claim: Claim
    metric_operands: MetricOperands | None
    text: str
    may_be_negative: bool


_parsed_bounds: dict[object, _ParsedBound | None] = {None: None}
# Inequalities in a helper that takes its metric as an argument. They are parsed separately for each caller.
_by_caller: set[ast.AST | None] = set()


def comparison_of(frame: FrameType, node: ast.AST | None, sides: Sides, code_kinds: CodeKinds) -> Comparison | None:
    """Returns the comparison that an inequality amounts to, or None unless the inequality is a bound."""
    if not is_numeric(sides[0]) or not is_numeric(sides[1]) or (parsed := _parse_cached(node, frame)) is None:
        return None
    bound = parsed.bound
    metric, limit = sides[::-1] if bound.flipped else sides
    if not bound.tally and (isinstance(metric, int) or dtype_name(metric) not in FORMATS):
        return None
    try:
        comparison = (_from_lower_bound if bound.is_lower_bound else _from_upper_bound)(
            parsed, metric, limit, frame, code_kinds
        )
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
        return None
    if comparison:
        comparison.claim, comparison.sides = parsed.claim, (parsed.text, "0")
        comparison.frame, comparison.metric_and_limit = frame, (metric, limit)
    return comparison


def values_in(frame: FrameType, node: ast.Compare) -> Sides:
    """Returns the values of both sides of an inequality between variables or numbers, without running it."""
    small, large = (_name_or_constant(side, frame) for side in ordered_sides(node) or ())
    return small, large


def evaluate_with_tolerance(
    comparison: Comparison, tolerance: Tolerance, sides: Sides, less: Callable[..., Any]
) -> Any:
    """Returns the inequality's result under another tolerance, with the limit written as an edit would write it."""
    assert comparison.claim and comparison.bound
    if comparison.ratio:
        return (comparison.ratio.needed <= (tolerance.multiplier or 0.0)) != comparison.claim.negated
    if comparison.code.rtol:
        size = comparison.expected
        with unobserved():
            error, allowed = comparison.actual - size, tolerance.atol + tolerance.rtol * size
            return less(allowed, error) if comparison.claim.flipped else less(error, allowed)
    scale = comparison.bound.scale
    limit = float(scale.format(tolerance.atol)) if scale else tolerance.atol
    return less(limit, sides[1]) if comparison.claim.flipped else less(sides[0], limit)


def _parse_cached(node: ast.AST | None, frame: FrameType) -> _ParsedBound | None:
    """Parses an inequality once, or once for each caller if its metric is passed in as an argument."""
    if node not in _parsed_bounds:
        parsed = _parsed_bounds[node] = _parse(node, frame, Context(scope_of(frame), frame.f_code.co_filename))
        if not (parsed and (parsed.bound.subtractions or parsed.bound.tally)) and any(
            map(uses_a_parameter, ordered_sides(node) or ())
        ):
            _by_caller.add(node)
    if node not in _by_caller or frame.f_back is None:
        return _parsed_bounds[node]
    key = node, frame.f_back.f_code, frame.f_back.f_lasti
    if key not in _parsed_bounds:
        _parsed_bounds[key] = _parse(node, frame, context_of(frame))
    return _parsed_bounds[key]


def _parse(node: ast.AST | None, frame: FrameType, context: Context) -> _ParsedBound | None:
    bound = bound_at(node, context)
    if bound is None:
        return None
    metric_operands = None if bound.tally else find_metric_operands(bound, context.scope)
    first = next(filter(None, bound.subtractions), None)
    operands = (
        first.operands if first else metric_operands.sides if metric_operands else subtraction_operands(bound.metric)
    )
    claim = Claim(bound.node, bound.metric, bound.flipped, bound.negated, operands, bound.tally)
    may_be_negative = any(
        subtraction and (subtraction.signed or subtraction.allowances) for subtraction in bound.subtractions
    )
    return _ParsedBound(bound, claim, metric_operands, text_of(bound.metric), may_be_negative)


def _from_upper_bound(
    parsed: _ParsedBound, metric: Any, large: Any, frame: FrameType, code_kinds: CodeKinds
) -> Comparison | None:
    """Builds the comparison for an upper bound, `metric <= large`. Returns None if either value is out of range."""
    bound = parsed.bound
    if bound.tolerances and (elementwise := _with_rtol(parsed, metric, large, frame, code_kinds)):
        return elementwise
    factor, offset = _positive_number(bound.factor, frame), _positive_number(bound.offset, frame) or 0.0
    error, limit, uniform = _tightest(metric, large, offset)
    # Rounding can take a cosine past one, and an `rtol` term can be more than the error.
    negative = parsed.may_be_negative and (error < 0 or bool(getattr(metric, "ndim", 0)))
    dtype_and_device = _dtype_and_device(metric) if negative else None
    if bound.tally or negative or (bound.scale is ANGLE and error < 0):
        metric = error = max(error, 0.0)
    if error < 0 or not limit >= 0:
        return None
    comparison = Comparison(
        "bound", metric, 0.0, Tolerance(limit), governed=False, metric_dtype_device=dtype_and_device
    )
    node, value, prefix = bound.limit, limit, ""
    if bound.measured or not uniform:
        # Such a limit changes with the input, so its factor is the tolerance.
        _use_ratio_rule(comparison, error, max(limit - offset, 0.0) / (factor or 1.0), factor or 1.0, offset)
        node, value, prefix = (
            (bound.factor, factor, "the factor ") if bound.factor and factor else (node, math.nan, "a factor on ")
        )
    scale = MISSES if bound.tally else bound.scale
    comparison.bound = _written_bound(parsed, node, value, prefix, scale, code_kinds, frame)
    return comparison


def _with_rtol(
    parsed: _ParsedBound, metric: Any, large: Any, frame: FrameType, code_kinds: CodeKinds
) -> Comparison | None:
    """Expresses `error <= atol + rtol * size` as a comparator would, as a comparison of `size + error` with `size`."""
    assert parsed.bound.tolerances
    atol, rtol = (_number_or_nan(node, frame) for node in parsed.bound.tolerances)
    if not atol > 0 or not rtol >= 0:
        return None
    if getattr(metric, "ndim", 0) or getattr(large, "ndim", 0):
        with unobserved():
            error, limit = (as_tensor(side).cpu().double() for side in (metric, large))
            size: Any = (limit - atol).clamp(min=0) * (1 / rtol if rtol else 0.0)
            actual = size + error
    else:
        size = max(read_float(large) - atol, 0.0) / rtol if rtol else 0.0
        actual = size + read_float(metric)
    comparison = Comparison(
        "bound", actual, size, Tolerance(atol, rtol), governed=False, metric_dtype_device=_dtype_and_device(metric)
    )
    comparison.bound = _written_bound(parsed, parsed.bound.tolerances[0], atol, "", None, code_kinds, frame)
    return comparison


def _dtype_and_device(metric: Any) -> tuple[str, str | None]:
    """Returns the metric's dtype, and its device or None for the CPU."""
    with torch._C.DisableTorchFunction():
        is_on_a_device = isinstance(metric, torch.Tensor) and not metric.is_cpu
        return dtype_name(metric), metric.device.type if is_on_a_device else None


def _number_or_nan(node: ast.expr, frame: FrameType) -> float:
    value = static_value(node, frame)
    return float(value) if isinstance(value, int | float) else math.nan


def static_value(node: ast.expr, frame: FrameType) -> Any:
    """Returns the value of a number, a variable, or an attribute or item of one, without running any test code.

    Returns None for any other expression.
    """
    match node:
        case ast.Attribute(owner, name):
            found = static_value(owner, frame)
            if name == "dtype" and is_numeric(found):
                with torch._C.DisableTorchFunction():
                    return getattr(found, name, None)
            return inspect.getattr_static(found, name, None)
        case ast.Subscript(table, key):
            found = static_value(table, frame)
            with suppress(LookupError, TypeError):
                return found[static_value(key, frame)] if type(found) in (dict, list, tuple) else None
    return _name_or_constant(node, frame) if isinstance(node, ast.Name | ast.Constant) else None


def _from_lower_bound(
    parsed: _ParsedBound, metric: Any, small: Any, frame: FrameType, code_kinds: CodeKinds
) -> Comparison | None:
    """Builds the comparison for a lower bound, such as `sqnr >= 40`, by converting it to the error that it allows."""
    bound = parsed.bound
    lowest, lower_bound = _extreme(metric, torch.min), _extreme(small, torch.max)
    is_a_share = lower_bound <= 1 and dtype_name(metric) in FORMATS
    scale = (SHARE if is_a_share else COUNT) if bound.tally else bound.scale
    assert scale and scale.to_error
    error, limit = scale.to_error(lowest), scale.to_error(lower_bound)
    if not 0 <= limit < math.inf:
        return None
    comparison = Comparison("bound", error, 0.0, Tolerance(limit), governed=False)
    comparison.bitwise = lower_bound == math.inf and not bound.measured
    if bound.measured:
        # Subtracting decibels from another metric multiplies its error by a factor.
        factor = 10 ** ((_positive_number(bound.offset, frame) or 0.0) / 20) if scale is DECIBELS else 1.0
        _use_ratio_rule(comparison, error, limit / factor, factor, 0.0)
    value = math.nan if bound.measured else lower_bound
    comparison.bound = _written_bound(parsed, bound.limit, value, "", scale, code_kinds, frame)
    return comparison


def _use_ratio_rule(comparison: Comparison, error: float, measured: float, factor: float, offset: float) -> None:
    """Makes the comparison follow the ratio rule: `error <= factor * measured + offset`."""
    measured = min(measured, sys.float_info.max)
    comparison.code, comparison.golden = Tolerance(multiplier=factor), 0.0
    comparison.ratio = Ratio(error, error, measured, measured, quotient(error - offset, measured))


def _tightest(small: Any, large: Any, offset: float) -> tuple[float, float, bool]:
    """Returns the error and the limit at the worst element, and whether all elements have that limit."""
    if not getattr(small, "ndim", 0) and not getattr(large, "ndim", 0):
        return read_float(small), large if type(large) is float else read_float(large), True
    with unobserved():
        sides = torch.broadcast_tensors(*(as_tensor(side).cpu().double() for side in (small, large)))
        errors, limits = (side.flatten() for side in sides)
        worst = int(((errors - offset) / (limits - offset)).nan_to_num(0.0, math.inf, -math.inf).argmax())
        return float(errors[worst]), float(limits[worst]), bool((limits == limits[0]).all())


def _extreme(value: Any, pick: Callable[[torch.Tensor], torch.Tensor]) -> float:
    if not getattr(value, "ndim", 0):
        return read_float(value)
    with unobserved():
        return float(pick(as_tensor(value)))


def _written_bound(
    parsed: _ParsedBound,
    node: ast.expr,
    value: float,
    prefix: str,
    scale: Scale | None,
    code_kinds: CodeKinds,
    frame: FrameType,
) -> WrittenBound:
    """Describes a bound's limit. `node` is the expression that a person would edit."""
    description, span = _describe_limit(node, prefix, code_kinds, frame.f_code.co_filename)
    source = _item_in_use(node, frame) if isinstance(node, ast.Subscript) else node
    return WrittenBound(description, span, source, value, scale, parsed.bound.subtractions, parsed.metric_operands)


@lru_cache(maxsize=4096)
def _describe_limit(node: ast.expr, prefix: str, code_kinds: CodeKinds, filename: str) -> tuple[str, SourceSpan]:
    span = span_of(node, filename, code_kinds)
    return f"{prefix}`{text_of(node)}` at {span.file}:{span.line}", span


def _item_in_use(lookup: ast.Subscript, frame: FrameType) -> ast.expr:
    """Returns the dict item that `LIMITS[dtype]` picks. It goes by the key, since items may hold the same number."""
    table, live, key = dict_literal_behind(lookup), static_value(lookup.value, frame), static_value(lookup.slice, frame)
    if table is None or type(live) is not dict or len(live) != len(table.values):
        return lookup
    return next(
        (
            item
            for live_key, item in zip(live, table.values, strict=True)
            if type(live_key) is type(key) and live_key == key
        ),
        lookup,
    )


def _name_or_constant(node: ast.expr | None, frame: FrameType) -> Any:
    if isinstance(node, ast.Name):
        return scope_of(frame)(node.id)
    return getattr(node, "value", None)


def _positive_number(node: ast.expr | None, frame: FrameType) -> float | None:
    value = node and _name_or_constant(node, frame)
    return float(value) if isinstance(value, int | float) and 0 < value < math.inf else None
