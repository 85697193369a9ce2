"""Follows a number, an address or a mask from its use to the line that defines it. Such lines leave no step."""

import ast
from collections.abc import Collection

from tolbot.capture.sites.syntax import callee, enclosing_function, nodes_in, nodes_of
from tolbot.shadow.tape.ops import Line

_GIVE_NUMBERS = {"len", "float", "int", "size", "numel"}


def literal_of(number: float, use: Line) -> Line | None:
    """Returns the one line of the file that has this number as a literal, as a default or a constant does."""
    constants = (node for node in nodes_of(use[0]) if isinstance(node, ast.Constant))
    lines = {node.lineno for node in constants if node.value == abs(number)}
    return (use[0], lines.pop()) if len(lines) == 1 else None


def has_literal(number: float, use: Line) -> bool:
    statement = _statement_at(*use)
    return statement is not None and any(node.value == abs(number) for node in nodes_in(statement, ast.Constant))


def variable_of(uses: Collection[Line], computing: Collection[Line]) -> Line | None:
    """Returns the assignment of the one plain number that these lines use, and that no other line does.

    `computing` has the lines that compute on tensors.
    """
    file, line = min(uses)
    if not (statement := _statement_at(file, line)):
        return None
    names, found = nodes_in(enclosing_function(statement), ast.Name), set()
    for name in {node.id for node in nodes_in(statement, ast.Name)}:
        readers = (node for node in names if node.id == name and isinstance(node.ctx, ast.Load))
        match _assignments(name, statement):
            case [only] if (file, only.lineno) not in computing and _is_a_number(only.value):
                found |= {(file, only.lineno)} if all((file, node.lineno) in uses for node in readers) else set()
    return found.pop() if len(found) == 1 else None


def arguments_of(function: str, use: Line) -> list[Line]:
    """Returns the assignments of a call's first argument and its `mask`, the last first, if both are names."""
    statement = _statement_at(*use)
    calls = [node for node in nodes_in(statement, ast.Call) if callee(node) == function] if statement else []
    if not statement or len(calls) != 1:
        return []
    given = [*calls[0].args[:1], *(keyword.value for keyword in calls[0].keywords if keyword.arg == "mask")]
    names = [node.id for node in given if isinstance(node, ast.Name)]
    found = (each for name in names for each in reversed(_assignments(name, statement)))
    return [(use[0], each.lineno) for each in found] if len(names) == len(given) else []


def _statement_at(file: str, line: int) -> ast.stmt | None:
    around = (n for n in nodes_of(file) if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0))
    return max(around, key=lambda node: node.lineno, default=None)


def _assignments(name: str, use: ast.stmt) -> list[ast.Assign | ast.AugAssign]:
    """Returns, in order, the function's assignments to a name before its use, and any later `+=` of a loop."""
    found = []
    for node in nodes_in(enclosing_function(use), ast.Assign | ast.AugAssign):
        is_update = isinstance(node, ast.AugAssign)
        target = node.target if is_update else node.targets[0]
        if isinstance(target, ast.Name) and target.id == name and (is_update or node.lineno < use.lineno):
            found.append(node)
    return sorted(found, key=lambda node: node.lineno)


def _is_a_number(value: ast.AST) -> bool:
    """Returns whether an expression has only arithmetic and sizes, and so makes no view of a tensor."""
    for node in nodes_in(value):
        if (
            isinstance(node, ast.Call)
            and callee(node) not in _GIVE_NUMBERS
            and not ast.unparse(node).startswith("math.")
        ):
            return False
        if isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") != "shape":
            return False
        if isinstance(node, ast.Attribute) and node.attr in ("T", "mT", "weight", "bias", "grad", "data"):
            return False
    return True
