"""Reads from the source whether an inequality bounds a numerical error, and what a person would edit."""

import ast
from functools import cache
from typing import NamedTuple

from tolbot.capture.sites.differences import Context, Subtraction, subtractions_in
from tolbot.capture.sites.expressions import (
    is_error,
    is_plain,
    parts,
    source_of,
    values_of,
    words_of,
)
from tolbot.capture.sites.pass_rates import tally_of
from tolbot.capture.sites.result_use import ResultUse, result_use
from tolbot.capture.sites.syntax import (
    ancestors,
    callee,
    enclosing_function,
    is_an_assertion,
    nodes_in,
    ordered_sides,
    parent,
)
from tolbot.capture.sites.units import Scope, may_be_a_floor, scale_at
from tolbot.numerics.scales import BEYOND_RTOL, Scale

# For reading a function that is not running.
UNKNOWN = Context(lambda _: None, "")
_COMPARATORS = ("allclose", "isclose", "equal")


class Inequality(NamedTuple):
    """`figure <= limit`, or `>=` for a floor. A measured limit is read as `factor * measured + offset`."""

    node: ast.AST
    figure: ast.expr
    limit: ast.expr
    # The figure is the larger side as written.
    flipped: bool
    # The expression is true where the bound is broken, as in `if err > tol: raise`.
    negated: bool
    scale: Scale | None = None
    measured: bool = False
    factor: ast.expr | None = None
    offset: ast.expr | None = None
    # It bounds how many comparisons were close.
    tally: bool = False
    # What the figure measures, where the source shows it. None is a further term that can't be read.
    subtractions: tuple[Subtraction | None, ...] = ()
    # For a limit of the form `atol + rtol * abs(value)`: those two.
    tolerances: tuple[ast.expr, ast.expr] | None = None

    @property
    def is_floor(self) -> bool:
        return self.flipped != self.negated


def bound_at(node: ast.AST | None, context: Context = UNKNOWN) -> Inequality | None:
    """None for inequalities of other kinds: a count, a duration, a falling loss, or a difference that must be large."""
    sides = ordered_sides(node)
    if node is None or sides is None:
        return None
    if tallied := _tally_at(node):
        return tallied
    for flipped in (False, True):
        figure, limit = sides[::-1] if flipped else sides
        scale = scale_at(figure, context.scope)
        negated = flipped != bool(scale and scale.to_floor)
        if not _claims(node, negated):
            continue
        found = tuple(subtractions_in(figure, context))
        if any(one and (one.is_a_resource or _is_a_training_loss(one)) for one in found):
            return None
        if scale or is_error(figure) or _measures_a_difference(figure, limit, found):
            less_a_term = bool(found) and all(one and one.allowances == list(one.adjustments) != [] for one in found)
            scale = scale or (BEYOND_RTOL if less_a_term else None)
            bound = Inequality(node, figure, limit, flipped, negated, scale, subtractions=found)
            return _with_limit(bound, context.scope)
    return None


def _measures_a_difference(figure: ast.expr, limit: ast.expr, found: tuple[Subtraction | None, ...]) -> bool:
    """A signed difference that is held to zero states an order, and so does one loss that is held to another."""
    orders = getattr(limit, "value", None) == 0
    falls = all("loss" in ast.unparse(side).lower() for side in (figure, limit))
    return any(one and not (one.signed and orders) for one in found) and not falls


def _is_a_training_loss(subtraction: Subtraction) -> bool:
    """Whether its function trains, in a loop or with an optimizer, on this difference or another from its target."""
    nodes = nodes_in(enclosing_function(subtraction.node))
    steps = any(callee(node) == "step" for node in nodes)
    calls = (n for n in nodes if callee(n) == "backward" and (steps or any(map(_is_a_loop, ancestors(n)))))
    losses = (part for call in calls for part in ast.walk(call) if isinstance(part, ast.Name | ast.Call))
    trained = [one for loss in losses for one in subtractions_in(loss, UNKNOWN) if one]
    target = ast.dump(subtraction.operands[1])
    return any(one.node is subtraction.node or ast.dump(one.operands[1]) == target for one in trained)


def _is_a_loop(step: tuple[ast.AST, ast.AST]) -> bool:
    return isinstance(step[0], ast.For | ast.While)


def _is_an_error(figure: ast.expr) -> bool:
    return is_error(figure) or bool(subtractions_in(figure, UNKNOWN))


def is_worth_watching(node: ast.AST) -> bool:
    """Whether it may prove to be a bound, or an early way out of one, when it runs."""
    sides = ordered_sides(node)
    if sides is None or not (_claims(node, False) or _claims(node, True) or _returns_early(node)):
        return False
    # What a function measures shows only when it can be looked up.
    given = any(len(part.args) > 1 for side in sides for part in parts(side, 1) if isinstance(part, ast.Call))
    return given or any(_is_an_error(s) or may_be_a_floor(words_of(s)) for s in sides) or _tally_at(node) is not None


@cache
def skipped_by(node: ast.AST | None) -> ast.Compare | None:
    """For `if err < tiny: return`: the one bound between variables or numbers that the function then doesn't reach."""
    sides = ordered_sides(node)
    if not isinstance(node, ast.Compare) or not sides or not _returns_early(node) or not _is_an_error(sides[0]):
        return None
    later = [
        other
        for other in nodes_in(enclosing_function(node))
        if isinstance(other, ast.Compare) and other.lineno > node.lineno and is_worth_watching(other)
    ]
    known = len(later) == 1 and all(isinstance(s, ast.Name | ast.Constant) for s in ordered_sides(later[0]) or ())
    return later[0] if known else None


def _returns_early(node: ast.AST) -> bool:
    match parent(node):
        case ast.If(test, [*_, ast.Return(None | ast.Constant(True | None))]):
            return test is node
    return False


def _claims(node: ast.AST, negated: bool) -> bool:
    if is_an_assertion(node):
        return not negated
    return (
        result_use(node, not negated) in (ResultUse.ASSERTED, ResultUse.RETURNED)
        or tally_of(node, not negated) is not None
    )


def _tally_at(node: ast.AST) -> Inequality | None:
    """The inequality, if some comparison in its function is counted towards it."""
    for other in nodes_in(enclosing_function(node)):
        compares = callee(other) in _COMPARATORS
        if other is node or not (compares or (ordered_sides(other) and not is_an_assertion(other))):
            continue
        for close in (True,) if compares else (True, False):
            tally, own = tally_of(other, close), ordered_sides(other)
            counted = tally and tally.inequality is node and result_use(other, close) is ResultUse.OTHER
            if tally and counted and (not own or _is_an_error(own[not close])):
                small, large = ordered_sides(node) or (tally.side, tally.side)
                flipped = tally.side is large
                return Inequality(node, tally.side, small if flipped else large, flipped, tally.negated, tally=True)
    return None


def _with_limit(bound: Inequality, scope: Scope) -> Inequality:
    limit, offset = bound.limit, None
    if bound.is_floor:
        calls = (part for part in parts(limit) if isinstance(part, ast.Call))
        less = limit.right if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Sub) else None
        return bound._replace(measured=any(scale_at(call, scope) is bound.scale for call in calls), offset=less)
    if is_plain(limit) and not _scales_an_error(limit):
        return bound
    bound = bound._replace(tolerances=_tolerances_in(limit) if bound.subtractions else None)
    if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Add):
        offset, limit = _split(limit)
    factor = _split(limit)[0] if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Mult) else None
    return bound._replace(measured=True, factor=factor, offset=offset)


def _tolerances_in(limit: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    for atol, term in _either_order(limit, ast.Add):
        for rtol, size in _either_order(term, ast.Mult):
            settings = not any(isinstance(node, ast.Call) for one in (atol, rtol) for node in ast.walk(one))
            size = source_of(_held(size))
            if settings and callee(size) in ("abs", "absolute", "fabs") and not subtractions_in(size, UNKNOWN):
                return atol, rtol
    return None


def _either_order(node: ast.expr, operator: type[ast.operator]) -> list[tuple[ast.expr, ast.expr]]:
    node = _held(node)
    fits = isinstance(node, ast.BinOp) and isinstance(node.op, operator)
    return [(node.left, node.right), (node.right, node.left)] if fits and isinstance(node, ast.BinOp) else []


def _held(node: ast.expr) -> ast.expr:
    """Returns the one expression that a variable holds, or else the node itself."""
    values = values_of(node) if isinstance(node, ast.Name) else []
    return values[0] if len(values) == 1 else node


def _scales_an_error(limit: ast.expr) -> bool:
    """As in `2 * ref_err`, where the source doesn't show where `ref_err` comes from."""
    products = (node for node in ast.walk(limit) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult))
    return any(is_error(side) for product in products for side in (product.left, product.right))


def _split(node: ast.BinOp) -> tuple[ast.expr | None, ast.expr]:
    """The term that is a number or a variable set by hand, and the other."""
    for one, other in ((node.left, node.right), (node.right, node.left)):
        if isinstance(one, ast.Constant | ast.Name) and is_plain(one) and not is_error(one):
            return one, other
    return None, node
