"""Finds the piece of source that a frame is running."""

import ast
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import CodeType, FrameType

_parents: dict[ast.AST, ast.AST] = {}


def parent(node: ast.AST) -> ast.AST | None:
    return _parents.get(node)


def ancestors(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each enclosing node, with its child on the way there, up to the enclosing function."""
    while (outer := parent(node)) is not None:
        yield outer, node
        if isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            return
        node = outer


def enclosing_function(node: ast.AST) -> ast.AST:
    return [node, *(outer for outer, _ in ancestors(node))][-1]


def callee(call: ast.AST) -> str:
    """The last part of the called name: `assert_close` for `torch.testing.assert_close(...)`."""
    if not isinstance(call, ast.Call):
        return ""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def running_node(frame: FrameType) -> ast.AST | None:
    return node_at(frame.f_code, frame.f_lasti)


def node_at(code: CodeType, instruction: int) -> ast.AST | None:
    """The call, comparison or statement that an instruction belongs to. None where there is no source."""
    line, end_line, column, end_column = next(islice(code.co_positions(), instruction // 2, None))
    nodes = _nodes_by_last_line(code.co_filename).get(end_line or 0, [])
    # A method call that spans lines is reported from its name on, so only the end is dependable.
    ending_here = [node for node in nodes if node.end_col_offset == end_column]
    for node in ending_here:
        if (node.lineno, node.col_offset) == (line, column):
            return node
    return next((node for node in reversed(ending_here) if isinstance(node, ast.Call)), None)


@cache
def _nodes_by_last_line(filename: str) -> dict[int, list[ast.expr | ast.stmt]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found: dict[int, list[ast.expr | ast.stmt]] = defaultdict(list)
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.Constant | ast.expr_context):
                _parents[child] = node
        if isinstance(node, ast.Call | ast.Compare | ast.Assert | ast.Raise):
            found[node.end_lineno or 0].append(node)
    return found
