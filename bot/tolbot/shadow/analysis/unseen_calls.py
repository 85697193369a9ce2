"""Finds in the source the call of a kernel that bypassed the dispatcher, and so left no line on the tape."""

import ast

from tolbot.capture.sites.syntax import ancestors, callee, later_uses, nodes_of
from tolbot.shadow.tape.ops import Line


def call_that_fills(allocation: Line) -> Line | None:
    """Returns the one statement that passes on the variable assigned at this line, and discards the call's result."""
    file, line = allocation
    calls = set[int]()
    for node in nodes_of(file):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(lineno=start)) if start == line:
                for use in later_uses(node, name):
                    # A use inside a lambda is in no statement.
                    statement = next((outer for outer, _ in ancestors(use) if isinstance(outer, ast.stmt)), None)
                    call = statement.value if isinstance(statement, ast.Expr) else None
                    if isinstance(call, ast.Call) and _passes(call, use):
                        calls.add(call.lineno)
    return (file, calls.pop()) if len(calls) == 1 else None


def _passes(call: ast.Call, use: ast.Name) -> bool:
    """Returns whether the variable is in an argument of a call that may be a kernel's."""
    name = callee(call).lower()
    only_looks = any(word in name for word in ("assert", "check", "print", "save", "append"))
    return not only_looks and use not in ast.walk(call.func)
