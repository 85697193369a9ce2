"""Reads from its source whether a function of test code is a comparator that does its own arithmetic."""

import ast
import re
from collections.abc import Collection
from types import CodeType

from tolbot.capture.sites.expressions import is_difference, is_magnitude, looks_like_error
from tolbot.capture.sites.inequalities import bound_at
from tolbot.capture.sites.metric_operands import parameter_behind
from tolbot.capture.sites.result_use import ResultUse, result_use
from tolbot.capture.sites.syntax import ancestors, callee, definition_of, is_an_assertion, nodes_in, ordered_sides

TOLERANCES = {
    "atol": re.compile(r"atol|abs_?(tol|tolerance|err)|tol|tolerance|eps|epsilon"),
    "rtol": re.compile(r"rtol|rel_?(tol|tolerance|err)"),
}
_COMPARATOR_NAME = re.compile(r"assert|check|close|compar|verif|match|equal|near|same", re.IGNORECASE)
_NOT_A_COMPARATOR_NAME = re.compile(r"^test|(^|_)not_|Not[A-Z]|[dD]iffer(s|ent|$)|[dD]istinct|[uU]nequal")
_COMPARATORS = re.compile(r"(assert_?)?(all_?|is)?close|approx|assert(Almost|Rtol)Equal|assert_\w*almost_equal", re.I)


def is_named_like_a_comparator(code: CodeType) -> bool:
    return _COMPARATOR_NAME.search(code.co_name) is not None and not _NOT_A_COMPARATOR_NAME.search(code.co_name)


def tolerance_parameters(code: CodeType) -> dict[str, str]:
    """Returns the name of the parameter that holds each component of the tolerance, `atol` or `rtol`."""
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return {
        component: name
        for component, pattern in TOLERANCES.items()
        for name in reversed(names)
        if pattern.fullmatch(name)
    }


def compared_parameters(code: CodeType) -> tuple[str, str] | None:
    """Returns the two parameters that a comparator subtracts.

    Returns None if the function is not a comparator, or if a comparator that it calls, or a bound in it, is the check.
    """
    limits = tolerance_parameters(code) if is_named_like_a_comparator(code) else {}
    definition = definition_of(code) if limits else None
    nodes = nodes_in(definition) if definition else ()
    if not any(map(is_magnitude, nodes)) or any(_is_the_check(node, len(limits) == 2) for node in nodes):
        return None
    if not any(map(_may_fail, nodes)) or any(_forwards_tolerance(node, limits.values()) for node in nodes):
        return None
    differences = (node for node in nodes if isinstance(node, ast.BinOp) and is_difference(node))
    pairs = {frozenset(map(parameter_behind, (node.left, node.right))) for node in differences}
    operands = [[name for name in code.co_varnames if name in pair] for pair in pairs]
    operands = [pair for pair in operands if len(pair) == 2]
    # Any other difference that is measured could be the one that fails.
    others = (node for node in nodes if is_magnitude(node) and isinstance(node, ast.Call) and looks_like_error(node))
    measured = (
        part for node in others for part in ast.walk(node) if isinstance(part, ast.BinOp) and is_difference(part)
    )
    if len(operands) != 1 or any(parameter_behind(part.left) is None for part in measured):
        return None
    return operands[0][0], operands[0][1]


def _may_fail(node: ast.AST) -> bool:
    returns = isinstance(node, ast.Return) and node.value is not None
    return returns or isinstance(node, ast.Raise | ast.Assert) or callee(node).startswith(("assert", "fail"))


def _forwards_tolerance(node: ast.AST, limits: Collection[str]) -> bool:
    """Returns whether the node passes a tolerance to a function that may be the real comparator."""
    if not isinstance(node, ast.Call) or not _COMPARATOR_NAME.search(callee(node)) or callee(node) == "isclose":
        return False
    return any(getattr(given, "id", "") in limits for given in (*node.args, *(k.value for k in node.keywords)))


def _is_the_check(node: ast.AST, has_atol_and_rtol: bool) -> bool:
    """Returns whether this comparator call or bound is the check, in place of the function that holds it.

    A function with both an `atol` and an `rtol` says more than a bound in it does. But an asserted bound has always
    been the check.
    """
    if _COMPARATORS.fullmatch(callee(node)):
        return callee(node) != "isclose" or result_use(node) is not ResultUse.OTHER
    if not ordered_sides(node) or not bound_at(node):
        return False
    return not has_atol_and_rtol or is_an_assertion(node) or any(isinstance(n, ast.Assert) for n, _ in ancestors(node))
