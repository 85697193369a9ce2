"""Reads from the source which scale an error metric is on: decibels, a cosine, a relative error."""

import ast
import re
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from tolbot.capture.sites.expressions import (
    expanded_nodes,
    is_difference,
    is_magnitude,
    is_named_like_an_error,
    is_setting,
    last_assigned,
    subtraction_operands,
)
from tolbot.capture.sites.syntax import callee, definition_of, nodes_in
from tolbot.numerics.scales import ANGLE, COSINE, DECIBELS, PERCENT, RELATIVE, Scale

_NAMES = {
    DECIBELS: re.compile(r"(?<![a-z])(sqnr|p?snr|sdr)s?(?![a-z])|signal_?(to_?)?noise"),
    COSINE: re.compile(r"cosine(?!_?(dist|emb))|cos_?sim|similarity|corrcoef|pearson|(?<![a-z])pcc(?![a-z])"),
    RELATIVE: re.compile(r"(?<![a-z])rel(ative)?_?(l2|err|diff|norm|rms)"),
}
_KEEPS_THE_SCALE = re.compile(
    r"item|float|double|a?min|a?max|mean|median|abs|cpu|detach|numpy|to|tolist|round|clamp|sqrt"
)
_MAX_STEPS = 16
# Returns the value of one of the running code's variables, or None.
Scope = Callable[[str], Any]


def may_have_lower_bound(words: str) -> bool:
    """Returns whether these identifiers suggest a metric with a lower bound, before any function can be looked up."""
    return any(_NAMES[scale].search(words) for scale in (DECIBELS, COSINE)) or bool(re.search("log10|cos|dot", words))


def scale_at(node: ast.AST, scope: Scope, steps: int = _MAX_STEPS) -> Scale | None:
    """Returns the scale of an expression, or None if it has no known one. `scope` lets it follow calls."""
    if not steps:
        return None
    match node:
        case ast.Name(name):
            value = last_assigned(node)
            scale = scale_at(value, scope, steps - 1) if value else None
            return scale or (None if value and subtraction_operands(value) else _scale_of_name(name))
        case ast.Call():
            return _scale_of_call(node, scope, steps - 1)
        case ast.BinOp():
            return _scale_of_arithmetic(node, scope, steps - 1)
        case ast.Subscript(inner) | ast.UnaryOp(_, inner) | ast.ListComp(inner) | ast.GeneratorExp(inner):
            return scale_at(inner, scope, steps - 1)
        case ast.IfExp(_, first, second):
            return scale_at(first, scope, steps - 1) or scale_at(second, scope, steps - 1)
        case ast.Attribute(attr=name):
            return _scale_of_name(name)
    return None


def two_operand_function(call: ast.Call, scope: Scope) -> FunctionType | None:
    """Returns `function_named`, but only for a call with enough arguments to compare two values."""
    if len(call.args) + len(call.keywords) < 2 and not any(isinstance(given, ast.Starred) for given in call.args):
        return None
    return function_named(call, scope)


def function_named(call: ast.Call, scope: Scope) -> FunctionType | None:
    """Returns the Python function that a call refers to, if it can be looked up without running the project's code."""
    first, *rest = ast.unparse(call.func).split(".")
    found = scope(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, ModuleType) else getattr(type(found), name, None)
    return found if isinstance(found, FunctionType) else None


def _scale_of_name(name: str) -> Scale | None:
    scale = next((scale for scale, pattern in _NAMES.items() if pattern.search(name.lower())), None)
    return None if scale is not RELATIVE and is_named_like_an_error(name) else scale


def _scale_of_call(call: ast.Call, scope: Scope, steps: int) -> Scale | None:
    function = two_operand_function(call, scope)
    if function and not str(function.__module__).startswith(("torch.", "numpy")):
        definition = definition_of(function.__code__)
        results = (n.value for n in (nodes_in(definition, ast.Return) if definition else ()))
        scales = (scale_at(result, function.__globals__.get, steps) for result in results if result)
        return next(filter(None, scales), None) or _scale_of_name(callee(call))
    if named := _scale_of_name(callee(call)) or (
        None if isinstance(call.func, ast.Attribute) else scale_at(call.func, scope, steps)
    ):
        return named
    if not _KEEPS_THE_SCALE.fullmatch(callee(call)):
        return None
    operands = [call.func.value, *call.args] if isinstance(call.func, ast.Attribute) else call.args
    scale = next(filter(None, (scale_at(operand, scope, steps) for operand in operands[:3])), None)
    # The distance between two values in decibels is no longer on their scale.
    return None if is_magnitude(call) and scale is DECIBELS else scale


def _scale_of_arithmetic(node: ast.BinOp, scope: Scope, steps: int) -> Scale | None:
    left, right = node.left, node.right
    constant = next((side.value for side in (left, right) if isinstance(side, ast.Constant)), None)
    if constant in (10, 20) or isinstance(left, ast.UnaryOp):
        logarithm = any(callee(part) == "log10" for side in (left, right) for part in expanded_nodes(side, 1))
        if logarithm and isinstance(node.op, ast.Mult):
            return DECIBELS
    inner = scale_at(left, scope, steps) or scale_at(right, scope, steps)
    match node.op:
        case ast.Sub():
            return ANGLE if constant == 1 and inner is COSINE else inner if inner is DECIBELS else None
        case ast.Mult() if constant is not None:
            return PERCENT if constant == 100 and inner is RELATIVE else None
        case ast.Div():
            return _scale_of_quotient(left, right)
    return inner if isinstance(node.op, ast.Pow | ast.Add) else None


def _scale_of_quotient(top: ast.expr, bottom: ast.expr) -> Scale | None:
    """Returns the scale of `top / bottom`: a cosine, a relative error, a percentage, or None."""
    sides = subtraction_operands(top)
    if sides is None:
        products = (
            part for part in expanded_nodes(bottom) if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mult)
        )
        by_norms = any(
            all(any(map(is_magnitude, expanded_nodes(side))) for side in (p.left, p.right)) for p in products
        )
        if by_norms:
            return COSINE
    by_an_operand = sides and ast.unparse(bottom) in map(ast.unparse, sides)
    by_another_error = any(map(is_difference, expanded_nodes(bottom, 1)))
    if not by_an_operand and (is_setting(bottom) or by_another_error):
        return None
    in_percent = isinstance(top, ast.BinOp) and any(getattr(s, "value", None) == 100 for s in (top.left, top.right))
    return PERCENT if in_percent else RELATIVE
