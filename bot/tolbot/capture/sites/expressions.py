"""Reads what an expression is made of, through the variables of its function."""

import ast
import re
from collections.abc import Iterator

from tolbot.capture.sites.syntax import callee, enclosing_function, nodes_in, parent

_MAGNITUDE = re.compile(r"f?abs|absolute|(vector_|matrix_)?norm|dist|square|pow|(mse|l1)_loss")
_NAMED_LIKE_AN_ERROR = re.compile(
    r"(?<![a-z])(err|errs|errors?|diffs?|differences?|deltas?|residuals?|r?mse|mae|deviations?|discrepancy|ulps?)(?![a-z])"
)
_NOT_NUMERICAL = re.compile(
    r"(?<![a-z])(time|clock|perf_counter|monotonic|elapsed|duration|seconds|latency|memory|bytes)(?![a-z])"
)
_DEPTH = 3


def is_error(node: ast.expr) -> bool:
    found = list(parts(node))
    words = words_of(node)
    own = ast.unparse(node).lower()
    is_a_loss = re.search(r"loss(?!\()", own) and " - " not in own and not _NAMED_LIKE_AN_ERROR.search(own)
    if is_a_loss or _NOT_NUMERICAL.search(words):
        return False
    if isinstance(node, ast.Name | ast.Constant) and not any(isinstance(part, ast.Call | ast.Sub) for part in found):
        return isinstance(node, ast.Name) and bool(_NAMED_LIKE_AN_ERROR.search(node.id.lower())) and len(found) <= 2
    squared = any(isinstance(p, ast.BinOp) and isinstance(p.op, ast.Pow) and is_difference(p.left) for p in found)
    return squared or any(map(is_magnitude, found)) or bool(_NAMED_LIKE_AN_ERROR.search(words))


def is_named_like_an_error(name: str) -> bool:
    return _NAMED_LIKE_AN_ERROR.search(name.lower()) is not None


def is_magnitude(node: ast.AST) -> bool:
    return _MAGNITUDE.fullmatch(callee(node)) is not None


def is_difference(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)


def subtracted(error: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """The two sides of the difference that the error measures, where the source shows it."""
    found = next(filter(is_difference, parts(error)), None)
    return (found.left, found.right) if isinstance(found, ast.BinOp) else None


def is_plain(node: ast.expr) -> bool:
    """Whether it is a setting, and not a figure that the test measures."""
    calls = (part for part in parts(node) if isinstance(part, ast.Call))
    return not any(
        is_magnitude(call)
        or callee(call) in ("item", "std", "mean")
        or _NAMED_LIKE_AN_ERROR.search(callee(call).lower())
        for call in calls
    )


def may_join_several(error: ast.expr) -> bool:
    """As in `max(first, second)`, or the mean of a list of errors."""
    for part in parts(error):
        if isinstance(part, ast.Call) and re.fullmatch(r"max|min|sum|maximum|minimum|stack|cat", callee(part)):
            varying = [argument for argument in part.args if not isinstance(argument, ast.Constant)]
            if len(varying) > 1 or (isinstance(part.func, ast.Name) and len(part.args) == 1):
                return True
        if isinstance(part, ast.List | ast.ListComp | ast.GeneratorExp):
            return True
    return False


def words_of(node: ast.expr) -> str:
    return " ".join(getattr(part, "id", None) or getattr(part, "attr", "") for part in parts(node)).lower()


def parts(node: ast.AST, depth: int = _DEPTH) -> Iterator[ast.AST]:
    """Every node of an expression, and of what was last assigned to its variables, short of the compared values."""
    yield node
    if isinstance(node, ast.Name) and depth and (value := last_assigned(node)):
        yield from parts(value, depth - 1)
    for child in ast.iter_child_nodes(node):
        yield from parts(child, min(depth, 1) if is_difference(node) else depth)


def last_value(name: ast.Name) -> ast.expr | None:
    """As `last_assigned`, and also through `a, b = x, y`."""
    names = (node for node in nodes_in(enclosing_function(name)) if isinstance(node, ast.Name) and node.id == name.id)
    stores = [node for node in names if isinstance(node.ctx, ast.Store) and node.lineno < name.lineno]
    store = max(stores, key=lambda node: node.lineno, default=None)
    targets = parent(store) if store else None
    match parent(targets) if targets else None:
        case ast.Assign([ast.Tuple(left)], ast.Tuple(right)) as statement if (statement.end_lineno or 0) < name.lineno:
            if store in left and len(left) == len(right):
                return right[left.index(store)]
    return last_assigned(name)


def last_assigned(name: ast.Name) -> ast.expr | None:
    earlier = [
        node
        for node in nodes_in(enclosing_function(name))
        if isinstance(node, ast.Assign)
        and (node.end_lineno or 0, node.end_col_offset or 0) <= (name.lineno, name.col_offset)
        and any(isinstance(target, ast.Name) and target.id == name.id for target in node.targets)
    ]
    return max(earlier, key=lambda node: (node.lineno, node.col_offset)).value if earlier else None
