"""Finds the piece of source that a frame is running."""

import ast
import linecache
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

_INEQUALITY = re.compile(r"assert(Less|Greater)(Equal)?|assert_array_less")
# The functions of torch and numpy, and the methods of a tensor, that are equivalent to a comparison operator.
OPERATOR_OF = {
    **dict.fromkeys(("lt", "less"), "Lt"),
    **dict.fromkeys(("le", "less_equal"), "LtE"),
    **dict.fromkeys(("gt", "greater"), "Gt"),
    **dict.fromkeys(("ge", "greater_equal"), "GtE"),
}
_OPERATORS = ast.operator, ast.cmpop, ast.unaryop, ast.boolop
_LEAVES = {ast.Constant, *(operator for kind in _OPERATORS for operator in kind.__subclasses__())}
_RUNNING = ast.Call, ast.Compare, ast.Assert, ast.Raise
Position = tuple[int, int, int, int]
_parents: dict[ast.AST, ast.AST] = {}


def parent(node: ast.AST) -> ast.AST | None:
    return _parents.get(node)


def ancestors(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yields each enclosing node, paired with its child that holds `node`, up to the enclosing function."""
    while (outer := parent(node)) is not None:
        yield outer, node
        if isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            return
        node = outer


def enclosing_function(node: ast.AST) -> ast.AST:
    """Returns the function or lambda that holds the node, or else its module."""
    return [node, *(outer for outer, _ in ancestors(node))][-1]


def callee(call: ast.AST) -> str:
    """Returns the last part of the called name, as `assert_close` for `torch.testing.assert_close(...)`, or ""."""
    if not isinstance(call, ast.Call):
        return ""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def ordered_sides(node: ast.AST | None) -> tuple[ast.expr, ast.expr] | None:
    """Returns the sides of an inequality, ordered so that it reads `first < second`, or None for any other node.

    `x == inf` counts too, as a lower bound on `x`.
    """
    match node:
        case ast.Compare(left, [ast.Lt() | ast.LtE()], [right]):
            return left, right
        case ast.Compare(left, [ast.Gt() | ast.GtE()], [right]):
            return right, left
        case ast.Compare(left, [ast.Eq()], [ast.Attribute(attr="inf") | ast.Call(args=[ast.Constant("inf")]) as right]):
            return right, left
        case ast.Call(args=[first, second, *_]) if found := _INEQUALITY.fullmatch(callee(node)):
            return (second, first) if found[1] == "Greater" else (first, second)
        case ast.Call(ast.Attribute(first, name), [second], []) | ast.Call(ast.Attribute(_, name), [first, second], []):
            return {"L": (first, second), "G": (second, first)}.get(OPERATOR_OF.get(name, " ")[0])
    return None


def is_a_range(node: ast.AST | None) -> bool:
    """Returns whether the node is a chain of two inequalities, as in `low <= x <= high`."""
    kinds = [type(operator) for operator in node.ops] if isinstance(node, ast.Compare) else []
    return len(kinds) == 2 and ({*kinds} <= {ast.Lt, ast.LtE} or {*kinds} <= {ast.Gt, ast.GtE})


def is_an_assertion(inequality: ast.AST) -> bool:
    """Returns whether the inequality is a call that raises, such as `assertLess`, and not an expression."""
    return _INEQUALITY.fullmatch(callee(inequality)) is not None


def walk(root: ast.AST, parents: dict[ast.AST, ast.AST] | None = None) -> list[ast.AST]:
    """Returns what `ast.walk` yields, except `Load` and `Store`, in a third of the time. Fills `parents` if given."""
    nodes = [root]
    for node in nodes:
        for field in node._fields:
            value = getattr(node, field, None) if field != "ctx" else None
            for child in value if type(value) is list else (value,):
                if isinstance(child, ast.AST):
                    nodes.append(child)
                    if parents is not None and type(child) not in _LEAVES:
                        parents[child] = node
    return nodes


@lru_cache(maxsize=256)
def nodes_in(function: ast.AST, kind: Any = ast.AST) -> tuple[Any, ...]:
    """Returns the function's nodes of one type, or of a union of types."""
    return tuple(walk(function) if kind is ast.AST else (n for n in nodes_in(function) if isinstance(n, kind)))


def later_uses(statement: ast.stmt, name: str) -> Iterator[ast.Name]:
    """Yields each read of a variable after this statement, until the function assigns it again."""
    nodes = nodes_in(enclosing_function(statement))
    later = (n for n in nodes if isinstance(n, ast.Name) and n.id == name and n.lineno > (statement.end_lineno or 0))
    for use in sorted(later, key=lambda node: (node.lineno, isinstance(node.ctx, ast.Store))):
        if isinstance(use.ctx, ast.Store):
            return
        yield use


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    nodes = _nodes_by_last_line(code.co_filename).get(-code.co_firstlineno, [])
    return next((node for node in nodes if isinstance(node, ast.FunctionDef)), None)


def position_of(node: ast.expr) -> Position:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


@cache
def inequality_at(filename: str, position: Position) -> ast.expr | None:
    nodes = _nodes_by_last_line(filename).get(position[2], [])
    here = (node for node in nodes if isinstance(node, ast.expr) and position_of(node) == position)
    return next((node for node in here if ordered_sides(node) or is_a_range(node)), None)


def running_node(frame: FrameType) -> ast.AST | None:
    return node_at(frame.f_code, frame.f_lasti)


def node_at(code: CodeType, instruction: int) -> ast.AST | None:
    """Returns the call, comparison or statement that an instruction belongs to, or None if there is no source."""
    return _node_at(code, instruction, code.co_filename)


@lru_cache(maxsize=4096)
def _node_at(code: CodeType, instruction: int, filename: str) -> ast.AST | None:
    """`filename` is part of the key because equal code objects may come from different files."""
    line, end_line, column, end_column = next(islice(code.co_positions(), instruction // 2, None))
    nodes = _nodes_by_last_line(filename).get(end_line or 0, [])
    # A method call that spans lines is reported from its name on, so only the end is dependable.
    ending_here = [node for node in nodes if node.end_col_offset == end_column]
    for node in ending_here:
        if (node.lineno, node.col_offset) == (line, column):
            return node
    return next((node for node in reversed(ending_here) if isinstance(node, ast.Call)), None)


@cache
def nodes_of(filename: str) -> list[ast.AST]:
    """Returns every node of a source file, and registers each with `parent`. Empty if the file can't be parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return walk(ast.parse("".join(linecache.getlines(filename))), _parents)
    except (SyntaxError, ValueError, RecursionError):
        return []


@cache
def _nodes_by_last_line(filename: str) -> dict[int, list[ast.expr | ast.stmt]]:
    """Indexes a file's calls, comparisons, asserts and raises by last line, and its functions by negated first line."""
    found: dict[int, list[ast.expr | ast.stmt]] = defaultdict(list)
    for node in nodes_of(filename):
        if isinstance(node, ast.FunctionDef):
            found[-(node.decorator_list[0].lineno if node.decorator_list else node.lineno)].append(node)
        elif isinstance(node, _RUNNING):
            found[node.end_lineno or 0].append(node)
    return found
