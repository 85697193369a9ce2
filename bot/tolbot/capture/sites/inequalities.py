"""Reads from the source whether an inequality bounds a numerical error, and which number a person would edit."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from tolbot.capture.sites.syntax import callee, enclosing_function

_MAGNITUDE = re.compile(r"f?abs|absolute|(vector_|matrix_)?norm|dist|square|pow|(mse|l1)_loss")
_NAMED_LIKE_AN_ERROR = re.compile(
    r"(?<![a-z])(err|errs|errors?|diffs?|differences?|deltas?|residuals?|r?mse|mae|deviations?|discrepancy|ulps?)(?![a-z])"
)
_NOT_NUMERICAL = re.compile(
    r"(?<![a-z])(time|clock|perf_counter|monotonic|elapsed|duration|seconds|latency|memory|bytes)(?![a-z])"
)
_INEQUALITY = re.compile(r"assert(Less|Greater)(Equal)?")
_DEPTH = 3


class Inequality(NamedTuple):
    """`error <= limit`. A limit that is itself measured is read as `factor * measured + offset`."""

    error: ast.expr
    limit: ast.expr
    measured: bool = False
    factor: ast.expr | None = None
    offset: ast.expr | None = None


def ordered_sides(node: ast.AST | None) -> tuple[ast.expr, ast.expr] | None:
    """The side of an inequality that should be the smaller, then the other."""
    match node:
        case ast.Compare(left, [ast.Lt() | ast.LtE()], [right]):
            return left, right
        case ast.Compare(left, [ast.Gt() | ast.GtE()], [right]):
            return right, left
        case ast.Call(args=[first, second, *_]) if found := _INEQUALITY.fullmatch(callee(node)):
            return (first, second) if found[1] == "Less" else (second, first)
    return None


def bound_at(node: ast.AST | None) -> Inequality | None:
    """None for inequalities of other kinds: a count, a duration, a falling loss, or a difference that must be large."""
    sides = ordered_sides(node)
    if sides is None or not is_error(sides[0]):
        return None
    limit, offset = sides[1], None
    if _is_plain(limit) and not _scales_an_error(limit):
        return Inequality(*sides)
    if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Add):
        offset, limit = _split(limit)
    factor = _split(limit)[0] if isinstance(limit, ast.BinOp) and isinstance(limit.op, ast.Mult) else None
    return Inequality(*sides, measured=True, factor=factor, offset=offset)


def is_error(node: ast.expr) -> bool:
    parts = list(_parts(node, _DEPTH))
    words = " ".join(_word(part) for part in parts).lower()
    own = ast.unparse(node).lower()
    is_a_loss = re.search(r"loss(?!\()", own) and " - " not in own and not _NAMED_LIKE_AN_ERROR.search(own)
    if is_a_loss or _NOT_NUMERICAL.search(words):
        return False
    if isinstance(node, ast.Name | ast.Constant) and not any(isinstance(part, ast.Call | ast.Sub) for part in parts):
        return isinstance(node, ast.Name) and bool(_NAMED_LIKE_AN_ERROR.search(node.id.lower())) and len(parts) <= 2
    calls = (callee(part) for part in parts if isinstance(part, ast.Call))
    squared = any(isinstance(p, ast.BinOp) and isinstance(p.op, ast.Pow) and _is_difference(p.left) for p in parts)
    return squared or any(map(_MAGNITUDE.fullmatch, calls)) or bool(_NAMED_LIKE_AN_ERROR.search(words))


def subtracted(error: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """The two sides of the difference that the error measures, where the source shows it."""
    found = next(filter(_is_difference, _parts(error, _DEPTH)), None)
    return (found.left, found.right) if isinstance(found, ast.BinOp) else None


def _is_difference(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)


def _is_plain(node: ast.expr) -> bool:
    """Whether it is a setting, and not a figure that the test measures."""
    parts = list(_parts(node, _DEPTH))
    measures = (callee(part) for part in parts if isinstance(part, ast.Call))
    return not any(_MAGNITUDE.fullmatch(name) or name in ("item", "std", "mean") for name in measures) and not any(
        isinstance(part, ast.Call) and _NAMED_LIKE_AN_ERROR.search(callee(part).lower()) for part in parts
    )


def _scales_an_error(limit: ast.expr) -> bool:
    """As in `2 * ref_err`, where the source doesn't show where `ref_err` comes from."""
    products = (node for node in ast.walk(limit) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult))
    return any(is_error(side) for product in products for side in (product.left, product.right))


def _split(node: ast.BinOp) -> tuple[ast.expr | None, ast.expr]:
    """The term that is a number or a variable set by hand, and the other."""
    for one, other in ((node.left, node.right), (node.right, node.left)):
        if isinstance(one, ast.Constant | ast.Name) and _is_plain(one) and not is_error(one):
            return one, other
    return None, node


def _parts(node: ast.AST, depth: int) -> Iterator[ast.AST]:
    """Every node of an expression, and of what was last assigned to its variables, short of the compared values."""
    yield node
    if isinstance(node, ast.Name) and depth and (value := _assigned(node)):
        yield from _parts(value, depth - 1)
    for child in ast.iter_child_nodes(node):
        yield from _parts(child, min(depth, 1) if _is_difference(node) else depth)


def _assigned(name: ast.Name) -> ast.expr | None:
    earlier = [
        node
        for node in ast.walk(enclosing_function(name))
        if isinstance(node, ast.Assign)
        and (node.end_lineno or 0, node.end_col_offset or 0) <= (name.lineno, name.col_offset)
        and any(isinstance(target, ast.Name) and target.id == name.id for target in node.targets)
    ]
    return max(earlier, key=lambda node: (node.lineno, node.col_offset)).value if earlier else None


def _word(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")
