"""Reads what the code around a comparison does with its result."""

import ast
import re
from enum import Enum, auto

from tolbot.capture.sites.syntax import ancestors, callee, later_uses, parent

EXPECTS_FAILURE = re.compile(r"raises|suppress|expect\w*(fail|error|exception)", re.IGNORECASE)
_CATCHES_ASSERTIONS = re.compile(r"\b(AssertionError|Exception|BaseException|failureException)\b")


class ResultUse(Enum):
    ASSERTED = auto()  # The test fails if the operands are not close.
    RETURNED = auto()  # The caller decides.
    DISCARDED = auto()
    OTHER = auto()  # Negated, or control flow.


def result_use(node: ast.AST, close: bool = True) -> ResultUse:
    """Returns how an expression is used. It is true when the operands are close, or with `close` false when not."""
    outer = parent(node)
    match outer:
        case ast.UnaryOp(op=ast.Not() | ast.Invert()):
            return result_use(outer, not close)
        case ast.BoolOp(op, values) if isinstance(op, ast.And) == close or node is values[-1]:
            return result_use(outer, close)
        case ast.Compare(left, [ast.Is() | ast.Eq()], [ast.Constant(bool(value))]) if left is node:
            return result_use(outer, close == value)
        case ast.Compare(left, [op], [ast.Constant(0)]) if left is node and not close and _is_a_count(node):
            return (
                result_use(outer, isinstance(op, ast.Eq))
                if isinstance(op, ast.Eq | ast.NotEq | ast.Gt)
                else ResultUse.OTHER
            )
        case ast.Attribute(attr="sum" | "count_nonzero") if not close and isinstance(call := parent(outer), ast.Call):
            return ResultUse.OTHER if call.args or call.keywords else result_use(call, close)
        case ast.GeneratorExp(element) | ast.ListComp(element) if element is node:
            around = parent(outer)
            joined = around is not None and callee(around) == _reduction(close)
            return result_use(around, close) if around and joined else ResultUse.OTHER
        case ast.Attribute(attr=name) if name in ("item", _reduction(close)) and isinstance(
            call := parent(outer), ast.Call
        ):
            return ResultUse.OTHER if call.args or call.keywords else result_use(call, close)
        case ast.Call(args=[first, *_]) if first is node:
            return _use_as_argument(outer, close)
        case ast.Assert(test) if test is node and close:
            return ResultUse.ASSERTED
        case ast.Return() | ast.Lambda() if close:
            return ResultUse.RETURNED
        case ast.Expr():
            return ResultUse.DISCARDED
        case ast.If(test) if test is node:
            return _use_as_condition(outer, close)
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return _use_as_variable(outer, name, close)
        case ast.NamedExpr():
            return result_use(outer, close)
    return ResultUse.OTHER


def _is_a_count(node: ast.AST) -> bool:
    """Returns whether the node may be a count of mismatches, given the steps that `result_use` has followed.

    A mask that is compared with zero is still a mask.
    """
    return isinstance(node, ast.Name) or callee(node) in ("sum", "count_nonzero", "item")


def _reduction(close: bool) -> str:
    """Returns the name of the reduction that keeps a mask's meaning."""
    return "all" if close else "any"


def _use_as_argument(call: ast.Call, close: bool) -> ResultUse:
    name = callee(call)
    joins = name == _reduction(close) or (not close and name in ("sum", "count_nonzero"))
    if name == "bool" or (joins and len(call.args) == 1 and not call.keywords):
        return result_use(call, close)
    return ResultUse.ASSERTED if name in (("assertTrue", "assert_") if close else ("assertFalse",)) else ResultUse.OTHER


def _use_as_condition(branch: ast.If, close: bool) -> ResultUse:
    when_not_close = branch.orelse if close else branch.body
    if close and not when_not_close and isinstance(branch.body[-1], ast.Return):
        block = getattr(parent(branch), "body", [])
        when_not_close = block[block.index(branch) + 1 :] if branch in block else []
    match when_not_close:
        case [*_, ast.Return(ast.Constant(False))]:
            return ResultUse.RETURNED
    return ResultUse.ASSERTED if _ends_in_failure(when_not_close) else ResultUse.OTHER


def _use_as_variable(assignment: ast.stmt, name: str, close: bool) -> ResultUse:
    kinds = {result_use(use, close) for use in later_uses(assignment, name)}
    return next((kind for kind in (ResultUse.ASSERTED, ResultUse.RETURNED) if kind in kinds), ResultUse.OTHER)


def _ends_in_failure(block: list[ast.stmt]) -> bool:
    match block[-1:]:
        case [ast.Raise(exception)]:
            return exception is None or "skip" not in (callee(exception) or ast.unparse(exception)).lower()
        case [ast.Assert(ast.Constant(value))]:
            return not value
        case [ast.Expr(call)]:
            return callee(call) == "fail"
        case [ast.If(body=body, orelse=orelse)]:
            return _ends_in_failure(body) and _ends_in_failure(orelse)
    return False


def is_asserted_first(mask: ast.AST) -> bool:
    """Returns whether the mask goes into a variable that is asserted before anything else is done with it."""
    match parent(mask):
        case ast.Assign([ast.Name(name)]) as assignment:
            first = next(later_uses(assignment, name), None)
            return first is not None and result_use(first) is ResultUse.ASSERTED
    return False


def failure_is_caught(node: ast.AST) -> bool:
    """Returns whether the node is under `pytest.raises` or similar, or in a `try` that swallows a failed assertion."""
    if any(EXPECTS_FAILURE.search(_called_names(manager)) for manager in context_managers(node)):
        return True
    return any(
        (handler.type is None or _CATCHES_ASSERTIONS.search(ast.unparse(handler.type)))
        and not _ends_in_failure(handler.body)
        for outer, child in ancestors(node)
        if isinstance(outer, ast.Try | ast.TryStar) and child in outer.body
        for handler in outer.handlers
    )


def context_managers(node: ast.AST) -> list[ast.expr]:
    """Returns the context expressions of the `with` blocks around the node, within its function."""
    withs = (outer for outer, child in ancestors(node) if isinstance(outer, ast.With) and child in outer.body)
    return [item.context_expr for outer in withs for item in outer.items]


def _called_names(expression: ast.expr) -> str:
    return " ".join(callee(node) for node in ast.walk(expression))
