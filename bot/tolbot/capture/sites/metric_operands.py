"""Reads from the source which two values a bound's metric compares. If it may cover others too, there is no answer."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from tolbot.capture.sites.check_names import parameters_filled
from tolbot.capture.sites.expressions import (
    MODULES,
    is_named_like_an_error,
    is_setting,
    last_value,
    looks_like_error,
    may_combine_errors,
    without_conversions,
)
from tolbot.capture.sites.inequalities import Inequality
from tolbot.capture.sites.metric_scales import Scope, scale_at, two_operand_function
from tolbot.capture.sites.syntax import ancestors, callee, definition_of, enclosing_function, nodes_in
from tolbot.numerics.scales import ANGLE, COSINE, DECIBELS

_BINARY_METRICS = re.compile(r"dist|(mse|l1)_loss|sub(tract)?")
_MUTATING_CALLS = re.compile(r".*_|backward|step|zero_grad")
_MAX_STEPS = 8


class MetricOperands(NamedTuple):
    """The two values that a bound's metric compares."""

    # As expressions of the function that holds the bound.
    sides: tuple[ast.expr, ast.expr]
    # The file of the function that computes the metric, unless it is written inline. Empty if it couldn't be read.
    metric_file: str | None = None
    # Whether evaluating the sides again at the bound gives the same values, without side effects.
    can_reevaluate: bool = False


def find_metric_operands(bound: Inequality, scope: Scope) -> MetricOperands | None:
    """Returns the two values that the bound's metric compares, or None unless the source shows exactly one pair."""
    found = _Reader(scope, bound.scale in (COSINE, ANGLE)).only_pair(bound.metric, _MAX_STEPS)
    return found and found._replace(can_reevaluate=all(can_reevaluate(side, bound.node) for side in found.sides))


def parameter_behind(node: ast.expr) -> str | None:
    """Returns the name of the parameter that the expression is, or is a conversion of."""
    name = without_conversions(node)
    if not isinstance(name, ast.Name):
        return None
    if value := last_value(name):
        return parameter_behind(value)
    function = enclosing_function(name)
    given = isinstance(function, ast.FunctionDef) and any(
        getattr(a, "arg", "") == name.id for a in ast.walk(function.args)
    )
    return name.id if given and not _stores(name, function, name) else None


class _Reader(NamedTuple):
    """Searches a metric's expression for the pairs of values that it compares."""

    scope: Scope
    is_cosine: bool

    def only_pair(self, metric: ast.expr, steps: int) -> MetricOperands | None:
        """Returns the pair that the metric compares, if there is only one.

        The operands may appear again, as in a denominator. How they were computed is not part of the metric.
        """
        first = next(filter(None, self._pairs(metric, (), steps)), None)
        if first is None or may_combine_errors(metric):
            return None
        operands = tuple(n.id for side in first.sides for n in ast.walk(side) if isinstance(n, ast.Name))
        return first if set(self._pairs(metric, operands, steps)) == {first} else None

    def _pairs(self, node: ast.AST, operands: tuple[str, ...], steps: int) -> Iterator[MetricOperands | None]:
        """Yields each pair compared under the node. None marks a part that may be a metric but can't be read."""
        if not steps:
            yield None
        elif found := self._pair(node, steps):
            yield found
        elif isinstance(node, ast.Name) and node.id not in operands:
            value = last_value(node)
            if value and _always_holds(value, node):
                yield from self._pairs(value, operands, steps - 1)
            elif looks_like_error(node) or scale_at(node, self.scope) or (value and not is_setting(value)):
                yield None
        elif isinstance(node, ast.Call) and self._is_unread_metric(node):
            yield None
        else:
            for child in ast.iter_child_nodes(node):
                if not (isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Name)):
                    yield from self._pairs(child, operands, steps)

    def _is_unread_metric(self, call: ast.Call) -> bool:
        """Returns whether the call looks like a metric, although no pair of operands could be read from it."""
        is_project_metric = self._is_project_function(call) and (
            looks_like_error(call) or scale_at(call, self.scope) is not None
        )
        return is_project_metric or is_named_like_an_error(callee(call))

    def _is_project_function(self, call: ast.Call) -> bool:
        function = two_operand_function(call, self.scope)
        return function is not None and not str(function.__module__).startswith(("torch.", "numpy"))

    def _pair(self, node: ast.AST, steps: int) -> MetricOperands | None:
        """Returns the pair that this node itself compares, by a subtraction, a dot product or a call."""
        match node:
            case ast.BinOp(ast.Constant()) | ast.BinOp(_, _, ast.Constant()):
                return None
            case ast.BinOp(left, ast.Sub(), right) if not scale_at(node, self.scope):
                return MetricOperands((left, right))
            case ast.BinOp(top, ast.Div()) if self.is_cosine and (factors := _factors(top)):
                return MetricOperands(factors)
            case ast.Call():
                return self._pair_of_call(node, steps)
        return None

    def _pair_of_call(self, call: ast.Call, steps: int) -> MetricOperands | None:
        function = two_operand_function(call, self.scope) if self._is_project_function(call) else None
        metric_file = function.__code__.co_filename if function else None
        if function and metric_file and (definition := definition_of(function.__code__)):
            given = dict(zip(parameters_filled(call, function.__code__), call.args, strict=False))
            given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
            reader = _Reader(function.__globals__.get, self.is_cosine)
            results = [node.value for node in nodes_in(definition, ast.Return) if node.value]
            found = {reader.only_pair(result, steps - 1) for result in results if not _is_constant(result)}
            if len(found) == 1 and (inner := found.pop()):
                first, second = (given.get(parameter_behind(side) or "?") for side in inner.sides)
                return (
                    inner._replace(sides=(first, second), metric_file=inner.metric_file or metric_file)
                    if first and second
                    else None
                )
        if len(call.args) < 2:
            return None
        if not function and _BINARY_METRICS.fullmatch(callee(call)):
            return MetricOperands((call.args[0], call.args[1]))
        named = scale_at(call, self.scope) in (COSINE, DECIBELS) and not scale_at(call.args[0], self.scope)
        is_a_method = isinstance(call.func, ast.Attribute) and scale_at(call.func.value, self.scope)
        # What an unread function does with its arguments is unknown, so the metric's value must be verified later.
        unread = "" if function or callee(call) != "cosine_similarity" else None
        return MetricOperands((call.args[0], call.args[1]), metric_file=unread) if named and not is_a_method else None


def _is_constant(node: ast.expr) -> bool:
    return not any(isinstance(part, ast.Name) and part.id not in ("float", "math", *MODULES) for part in ast.walk(node))


def _factors(node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Returns the two operands of a dot product, or None if the node is not one."""
    match node:
        case ast.BinOp(left, ast.Mult() | ast.MatMult(), right):
            return left, right
        case ast.Name() if (value := last_value(node)) and _always_holds(value, node):
            return _factors(value)
        case ast.Call(ast.Attribute(owner, name), arguments):
            operands = arguments if getattr(owner, "id", "") in MODULES else [owner, *arguments]
            if name in ("dot", "vdot", "inner") and len(operands) == 2:
                return operands[0], operands[1]
            return _factors(operands[0]) if name in ("sum", "item") and operands else None
    return None


def _between(first: ast.AST, last: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes on the lines between `first` and `last`."""
    lines = range(getattr(first, "end_lineno", 0) + 1, getattr(last, "lineno", 0))
    if isinstance(first, ast.FunctionDef):
        lines = range(first.lineno, lines.stop)
    return (node for node in nodes_in(enclosing_function(last)) if getattr(node, "lineno", 0) in lines)


def _stores(name: ast.Name, first: ast.AST, last: ast.AST) -> list[ast.Name]:
    """Returns the places between `first` and `last` where the variable is assigned or deleted."""
    names = (node for node in _between(first, last) if isinstance(node, ast.Name))
    return [node for node in names if node.id == name.id and not isinstance(node.ctx, ast.Load)]


def _always_holds(value: ast.expr, use: ast.Name) -> bool:
    """Returns whether the variable has this value at this use on every path."""
    around = {node for pair in ancestors(use) for node in pair}
    for outer, child in ancestors(value):
        if outer in around:
            beside = (block for _, block in ast.iter_fields(outer) if isinstance(block, list) and child in block)
            return any(not around.isdisjoint(block) for block in beside) and not _stores(use, value, use)
        if not isinstance(outer, ast.Assign | ast.Tuple | ast.With):
            return False
    return False


def can_reevaluate(side: ast.expr, bound: ast.AST) -> bool:
    """Returns whether evaluating the expression again at the bound gives the same value, without side effects."""
    parts = list(ast.walk(side))
    if any(
        isinstance(part, ast.NamedExpr) or (isinstance(part, ast.Call) and without_conversions(part) is part)
        for part in parts
    ):
        return False
    if any(_stores(part, side, bound) for part in parts if isinstance(part, ast.Name)):
        return False
    assignment = next((outer for outer, _ in ancestors(side) if isinstance(outer, ast.Assign)), None)
    names = {part.id for part in parts if isinstance(part, ast.Name)}
    if assignment and any(
        getattr(node, "id", None) in names for target in assignment.targets for node in ast.walk(target)
    ):
        return False
    return not any(
        _MUTATING_CALLS.fullmatch(callee(node))
        or isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load))
        for node in _between(side, bound)
    )
