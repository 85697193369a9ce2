"""Reads from the source whether an inequality bounds a numerical error, and what a person would edit."""

import ast
from functools import cache
from typing import NamedTuple

from tolbot.capture.sites.differences import Context, Subtraction, subtractions_in
from tolbot.capture.sites.expressions import (
    expanded_nodes,
    identifiers_of,
    is_setting,
    looks_like_error,
    possible_values,
    without_conversions,
)
from tolbot.capture.sites.metric_scales import Scope, may_have_lower_bound, scale_at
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
from tolbot.numerics.scales import BEYOND_RTOL, Scale

# The context for reading a function that is not running: no variable has a value.
STATIC_CONTEXT = Context(lambda _: None, "")
_COMPARATORS = ("allclose", "isclose", "equal")


class Inequality(NamedTuple):
    """A bound as it is written: `metric <= limit`, or `metric >= limit` for a lower bound.

    A limit that the test measures is read as `factor * measured + offset`.
    """

    node: ast.AST
    metric: ast.expr
    limit: ast.expr
    # The metric is on the larger side of the inequality as written.
    flipped: bool
    # The expression is true when the bound is violated, as in `if err > tol: raise`.
    negated: bool
    scale: Scale | None = None
    measured: bool = False
    factor: ast.expr | None = None
    offset: ast.expr | None = None
    # It bounds a pass rate: how many comparisons were close.
    tally: bool = False
    # What the metric measures, if the source shows it. None marks a further term that can't be read.
    subtractions: tuple[Subtraction | None, ...] = ()
    # For a limit of the form `atol + rtol * abs(value)`: the expressions of `atol` and `rtol`.
    tolerances: tuple[ast.expr, ast.expr] | None = None

    @property
    def is_lower_bound(self) -> bool:
        return self.flipped != self.negated


def bound_at(node: ast.AST | None, context: Context = STATIC_CONTEXT) -> Inequality | None:
    """Parses an inequality as a bound on a numerical error.

    Returns None for other inequalities: a count, a duration, a falling loss, or a difference that must be large.
    """
    sides = ordered_sides(node)
    if node is None or sides is None:
        return None
    if tallied := _tally_at(node):
        return tallied
    for flipped in (False, True):
        metric, limit = sides[::-1] if flipped else sides
        scale = scale_at(metric, context.scope)
        negated = flipped != bool(scale and scale.to_lower_bound)
        if not _is_required(node, negated):
            continue
        found = tuple(subtractions_in(metric, context))
        if any(
            subtraction and (subtraction.is_a_resource or _is_a_training_loss(subtraction)) for subtraction in found
        ):
            return None
        if scale or looks_like_error(metric) or _measures_a_difference(metric, limit, found):
            has_rtol_term = bool(found) and all(
                subtraction and subtraction.allowances == list(subtraction.adjustments) != [] for subtraction in found
            )
            scale = scale or (BEYOND_RTOL if has_rtol_term else None)
            bound = Inequality(node, metric, limit, flipped, negated, scale, subtractions=found)
            return _with_limit(bound, context.scope)
    return None


def _measures_a_difference(metric: ast.expr, limit: ast.expr, found: tuple[Subtraction | None, ...]) -> bool:
    """Returns whether the metric measures the error between two values.

    A signed difference that is compared with zero only states an order, and so does a comparison of two losses.
    """
    is_against_zero = getattr(limit, "value", None) == 0
    compares_losses = all("loss" in ast.unparse(side).lower() for side in (metric, limit))
    return (
        any(subtraction and not (subtraction.signed and is_against_zero) for subtraction in found)
        and not compares_losses
    )


def _is_a_training_loss(subtraction: Subtraction) -> bool:
    """Returns whether the subtraction belongs to a training loss.

    It does if its function trains, in a loop or with an optimizer, on this difference or another with the same target.
    """
    nodes = nodes_in(enclosing_function(subtraction.node))
    steps = any(callee(node) == "step" for node in nodes)
    calls = (n for n in nodes if callee(n) == "backward" and (steps or any(map(_is_a_loop, ancestors(n)))))
    losses = (part for call in calls for part in ast.walk(call) if isinstance(part, ast.Name | ast.Call))
    trained = [other for loss in losses for other in subtractions_in(loss, STATIC_CONTEXT) if other]
    target = ast.dump(subtraction.operands[1])
    return any(other.node is subtraction.node or ast.dump(other.operands[1]) == target for other in trained)


def _is_a_loop(step: tuple[ast.AST, ast.AST]) -> bool:
    return isinstance(step[0], ast.For | ast.While)


def _is_an_error(metric: ast.expr) -> bool:
    return looks_like_error(metric) or bool(subtractions_in(metric, STATIC_CONTEXT))


def is_worth_watching(node: ast.AST) -> bool:
    """Returns whether the inequality may turn out to be a bound, a score's, or an early return that skips one."""
    sides = ordered_sides(node)
    if sides is None or not (_is_required(node, False) or _is_required(node, True) or _returns_early(node)):
        return False
    # What a function measures shows only when it can be looked up.
    calls_with_two_values = any(
        len(part.args) > 1 for side in sides for part in expanded_nodes(side, 1) if isinstance(part, ast.Call)
    )
    return (
        calls_with_two_values
        or (isinstance(node, ast.Compare) and ResultUse.ASSERTED in (result_use(node), result_use(node, False)))
        or any(_is_an_error(s) or may_have_lower_bound(identifiers_of(s)) for s in sides)
        or _tally_at(node) is not None
    )


@cache
def bound_skipped_by(node: ast.AST | None) -> ast.Compare | None:
    """Returns the later bound that `if err < tiny: return` skips.

    Returns None unless there is exactly one, and it compares variables or numbers.
    """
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


def _is_required(node: ast.AST, negated: bool) -> bool:
    """Returns whether the test requires the inequality to be true, or with `negated` to be false."""
    if is_an_assertion(node):
        return not negated
    return (
        result_use(node, not negated) in (ResultUse.ASSERTED, ResultUse.RETURNED)
        or tally_of(node, not negated) is not None
    )


def _tally_at(node: ast.AST) -> Inequality | None:
    """Parses the inequality as a bound on a pass rate, if some comparison in its function is counted toward it."""
    for other in nodes_in(enclosing_function(node)):
        compares = callee(other) in _COMPARATORS
        if other is node or not (compares or (ordered_sides(other) and not is_an_assertion(other))):
            continue
        for close in (True,) if compares else (True, False):
            tally, other_sides = tally_of(other, close), ordered_sides(other)
            counted = tally and tally.inequality is node and result_use(other, close) is ResultUse.OTHER
            if tally and counted and (not other_sides or _is_an_error(other_sides[not close])):
                small, large = ordered_sides(node) or (tally.side, tally.side)
                flipped = tally.side is large
                return Inequality(node, tally.side, small if flipped else large, flipped, tally.negated, tally=True)
    return None


def _with_limit(bound: Inequality, scope: Scope) -> Inequality:
    """Returns the bound with its limit parsed: whether it is measured, its factor and offset, its `atol` and `rtol`."""
    limit, offset = bound.limit, None
    if bound.is_lower_bound:
        calls = (part for part in expanded_nodes(limit) if isinstance(part, ast.Call))
        subtrahend = limit.right if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Sub) else None
        return bound._replace(measured=any(scale_at(call, scope) is bound.scale for call in calls), offset=subtrahend)
    if is_setting(limit) and not _scales_an_error(limit):
        return bound
    bound = bound._replace(tolerances=_tolerances_in(limit) if bound.subtractions else None)
    if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Add):
        offset, limit = _split(limit)
    factor = _split(limit)[0] if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Mult) else None
    return bound._replace(measured=True, factor=factor, offset=offset)


def _tolerances_in(limit: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Returns `(atol, rtol)` if the limit has the form `atol + rtol * abs(value)`."""
    for atol, term in _either_order(limit, ast.Add):
        for rtol, size in _either_order(term, ast.Mult):
            settings = not any(isinstance(node, ast.Call) for component in (atol, rtol) for node in ast.walk(component))
            size = without_conversions(_single_value(size))
            if settings and callee(size) in ("abs", "absolute", "fabs") and not subtractions_in(size, STATIC_CONTEXT):
                return atol, rtol
    return None


def _either_order(node: ast.expr, operator: type[ast.operator]) -> list[tuple[ast.expr, ast.expr]]:
    """Returns both orders of a binary operation's operands, or an empty list if it is not this operator."""
    node = _single_value(node)
    fits = isinstance(node, ast.BinOp) and isinstance(node.op, operator)
    return [(node.left, node.right), (node.right, node.left)] if fits and isinstance(node, ast.BinOp) else []


def _single_value(node: ast.expr) -> ast.expr:
    """Returns the one expression that a variable holds, or else the node itself."""
    values = possible_values(node) if isinstance(node, ast.Name) else []
    return values[0] if len(values) == 1 else node


def _scales_an_error(limit: ast.expr) -> bool:
    """Returns whether the limit is a multiple of an error, as in `2 * ref_err` where `ref_err`'s source is unknown."""
    products = (node for node in ast.walk(limit) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult))
    return any(looks_like_error(side) for product in products for side in (product.left, product.right))


def _split(node: ast.BinOp) -> tuple[ast.expr | None, ast.expr]:
    """Returns the term that is a number or a variable set by hand, then the other. `(None, node)` if there is none."""
    for term, other in ((node.left, node.right), (node.right, node.left)):
        if isinstance(term, ast.Constant | ast.Name) and is_setting(term) and not looks_like_error(term):
            return term, other
    return None, node
