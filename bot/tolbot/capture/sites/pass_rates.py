"""Follows a comparison's outcome into a count or a share, and on to the inequality that asserts enough are close."""

import ast
from typing import NamedTuple

from tolbot.capture.sites.result_use import ResultUse, result_use
from tolbot.capture.sites.syntax import callee, is_an_assertion, later_uses, ordered_sides, parent

_COUNTS = ("sum", "mean", "count_nonzero")
_KEEPS = (
    "float",
    "double",
    "int",
    "long",
    "bool",
    "item",
    "to",
    "astype",
    "cpu",
    "numpy",
    "flatten",
    "array",
    "tensor",
)
_INVERTS = "logical_not"
_MAX_STEPS = 24


class Tally(NamedTuple):
    """An inequality that asserts a pass rate, such as `isclose(a, b).float().mean() > 0.99`."""

    inequality: ast.AST
    # The side of the inequality that holds the count.
    side: ast.expr
    # The inequality is true when the test fails.
    negated: bool


def tally_of(node: ast.AST, close: bool = True, counted: bool = False, steps: int = _MAX_STEPS) -> Tally | None:
    """Returns the asserted pass rate that an expression is counted toward, if there is one.

    The expression grows as the operands get closer, or with `close` false as they diverge.
    """
    outer = parent(node)
    if outer is None or not steps or not isinstance(node, ast.expr):
        return None
    if counted and (sides := ordered_sides(outer)) and node in sides:
        holds = (node is sides[1]) == close
        asserted = holds if is_an_assertion(outer) else result_use(outer, holds) is ResultUse.ASSERTED
        return Tally(outer, node, not holds) if asserted else None
    following, close, counts = _consumers(node, outer, close)
    tallies = (tally_of(consumer, close, counted or counts, steps - 1) for consumer in following)
    return next(filter(None, tallies), None)


def _consumers(node: ast.expr, outer: ast.AST, close: bool) -> tuple[list[ast.AST], bool, bool]:
    """Returns the nodes that the value flows into, `close` for those, and whether it is counted on the way."""
    call = parent(outer) if isinstance(outer, ast.Attribute) else outer
    if isinstance(call, ast.Call) and (outer is call.func or node in call.args[:1]):
        match call:
            case ast.Call(ast.Attribute(ast.Name(name), "append")) if isinstance(line := parent(call), ast.Expr):
                return list(later_uses(line, name)), close, False
        name = callee(call)
        return [call] * (name in (*_COUNTS, *_KEEPS, _INVERTS)), close != (name == _INVERTS), name in _COUNTS
    match outer:
        case ast.UnaryOp(ast.Not() | ast.Invert()):
            return [outer], not close, False
        case ast.BinOp(_, ast.Sub(), right):
            return [outer], close != (right is node), False
        case ast.BinOp(left, ast.Div() | ast.Mult() as op) if left is node or isinstance(op, ast.Mult):
            return [outer], close, False
        case ast.ListComp(element) | ast.GeneratorExp(element) if element is node:
            return [outer], close, False
        case ast.Assign([ast.Name(name)]):
            return list(later_uses(outer, name)), close, False
        case ast.AugAssign(ast.Name(name), ast.Add()) | ast.If(_, [ast.AugAssign(ast.Name(name), ast.Add())], []):
            return list(later_uses(outer, name)), close, True
    return [], close, False
