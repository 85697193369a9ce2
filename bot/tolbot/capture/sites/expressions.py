"""Reads what an expression is made of, through the variables of its function."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from tolbot.capture.sites.syntax import ancestors, callee, enclosing_function, nodes_in, parent

_MAGNITUDE = re.compile(r"f?abs_?|absolute|(vector_|matrix_)?norm|dist|square|pow|(mse|l1)_loss")
_NAMED_LIKE_AN_ERROR = re.compile(
    r"(?<![a-z])(err|errs|errors?|diffs?|differences?|deltas?|residuals?|r?mse|mae|deviations?|discrepancy|ulps?)(?![a-z])"
)
_NOT_NUMERICAL = re.compile(
    r"(?<![a-z])(time|clock|perf_counter|monotonic|elapsed|duration|seconds|latency|memory|bytes)(?![a-z])"
)
_CONVERTS = re.compile(
    r"float(32|64)?|double|detach|cpu|numpy|to|astype|clone|contiguous|flatten|ravel|view|reshape|(un)?squeeze|(as)?array"
)
MODULES = ("torch", "np", "numpy")
_DEPTH = 3


def looks_like_error(node: ast.expr) -> bool:
    """Returns whether the expression's calls and names suggest an error, for metrics that show no subtraction."""
    found = list(expanded_nodes(node))
    words = identifiers_of(node)
    text = ast.unparse(node).lower()
    is_a_loss = re.search(r"loss(?!\()", text) and " - " not in text and not _NAMED_LIKE_AN_ERROR.search(text)
    if is_a_loss or _NOT_NUMERICAL.search(words):
        return False
    if isinstance(node, ast.Name | ast.Constant) and not any(isinstance(part, ast.Call | ast.Sub) for part in found):
        return isinstance(node, ast.Name) and bool(_NAMED_LIKE_AN_ERROR.search(node.id.lower())) and len(found) <= 2
    squared = any(isinstance(p, ast.BinOp) and isinstance(p.op, ast.Pow) and is_difference(p.left) for p in found)
    return squared or any(map(is_magnitude, found)) or bool(_NAMED_LIKE_AN_ERROR.search(words))


def is_named_like_an_error(name: str) -> bool:
    return _NAMED_LIKE_AN_ERROR.search(name.lower()) is not None


def is_magnitude(node: ast.AST) -> bool:
    """Returns whether the node is a call that drops the sign, such as `abs`, `norm` or `mse_loss`."""
    return _MAGNITUDE.fullmatch(callee(node)) is not None


def is_difference(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)


def without_conversions(node: ast.expr) -> ast.expr:
    """Returns the expression without the calls around it that only convert, such as `.float().flatten()`."""
    if (
        not isinstance(node, ast.Call)
        or not isinstance(node.func, ast.Attribute)
        or not _CONVERTS.fullmatch(callee(node))
    ):
        return node
    is_module_function = getattr(node.func.value, "id", "") in MODULES and node.args
    return without_conversions(node.args[0] if is_module_function else node.func.value)


def subtraction_operands(error: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Returns the two operands of the difference that the error measures, if the source shows it."""
    found = next(filter(is_difference, expanded_nodes(error)), None)
    return (found.left, found.right) if isinstance(found, ast.BinOp) else None


def is_setting(node: ast.expr) -> bool:
    """Returns whether the expression is a setting, and not a value that the test measures."""
    calls = (part for part in expanded_nodes(node) if isinstance(part, ast.Call))
    return not any(
        is_magnitude(call)
        or callee(call) in ("item", "std", "mean")
        or _NAMED_LIKE_AN_ERROR.search(callee(call).lower())
        for call in calls
    )


def may_combine_errors(error: ast.expr) -> bool:
    """Returns whether the metric may combine several errors, as `max(first, second)` or the mean of a list does."""
    for part in expanded_nodes(error):
        if isinstance(part, ast.Call) and re.fullmatch(r"max|min|sum|maximum|minimum|stack|cat", callee(part)):
            varying = [argument for argument in part.args if not isinstance(argument, ast.Constant)]
            if len(varying) > 1 or (isinstance(part.func, ast.Name) and len(part.args) == 1):
                return True
        if isinstance(part, ast.List | ast.ListComp | ast.GeneratorExp):
            return True
    return False


def identifiers_of(node: ast.expr) -> str:
    """Returns the variable and attribute names in the expression and its `expanded_nodes`, as one lowercase string."""
    return " ".join(getattr(part, "id", None) or getattr(part, "attr", "") for part in expanded_nodes(node)).lower()


def expanded_nodes(node: ast.AST, depth: int = _DEPTH) -> Iterator[ast.AST]:
    """Yields every node of an expression, and of what was last assigned to its variables.

    Below a subtraction it follows only one assignment, to stay out of how the compared values were computed.
    """
    yield node
    if isinstance(node, ast.Name) and depth and (value := last_assigned(node)):
        yield from expanded_nodes(value, depth - 1)
    for child in ast.iter_child_nodes(node):
        yield from expanded_nodes(child, min(depth, 1) if is_difference(node) else depth)


def possible_values(name: ast.Name) -> list[ast.expr]:
    """Returns everything that the variable may hold here: what was assigned, added or appended, or is looped over."""
    around = {outer for outer, _ in ancestors(name)}
    for outer, _ in ancestors(name):
        for loop in getattr(outer, "generators", ()):
            if _binds(loop.target, name.id) and loop.iter not in (name, *around):
                return [loop.iter]
    values: list[ast.expr] = []
    for statement, value, replaces in _stores(enclosing_function(name)).get(name.id, ()):
        if (value.end_lineno or 0, value.end_col_offset or 0) <= (name.lineno, name.col_offset):
            always = statement in around or _runs_before(statement, around)
            values = [value] if replaces and always else [*values, value]
    return values


def _runs_before(statement: ast.AST, around: set[ast.AST]) -> bool:
    """Returns whether the statement shares a block with one of these nodes, outside any branch or loop of its own."""
    outer = parent(statement)
    if isinstance(outer, ast.With) and outer not in around:
        return _runs_before(outer, around)
    blocks = (block for _, block in ast.iter_fields(outer or statement) if isinstance(block, list))
    return any(statement in block and not around.isdisjoint(block) for block in blocks)


def _binds(target: ast.expr, name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(target))


@lru_cache(maxsize=64)
def _stores(function: ast.AST) -> dict[str, list[tuple[ast.AST, ast.expr, bool]]]:
    """Returns each variable's stores in order, as (statement, value, whether it replaces the earlier value)."""
    stores: dict[str, list[tuple[ast.AST, ast.expr, bool]]] = {}

    def store(statement: ast.AST, target: ast.expr, value: ast.expr, replaces: bool) -> None:
        match target, value:
            case ast.Tuple(names), ast.Tuple(values) if len(names) == len(values):
                for pair in zip(names, values, strict=True):
                    store(statement, *pair, replaces)
            case ast.Tuple(names), _:
                for part in names:
                    store(statement, part, value, replaces)
            case ast.Subscript(container), _:
                store(statement, container, value, False)
            case ast.Name(name), _:
                stores.setdefault(name, []).append((statement, value, replaces))

    for node in sorted(nodes_in(function), key=lambda n: (getattr(n, "lineno", 0), getattr(n, "col_offset", 0))):
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    store(node, target, value, True)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value) | ast.NamedExpr(target, value):
                store(node, target, value, True)
            case ast.AugAssign(target, ast.Add(), value) | ast.Call(
                ast.Attribute(target, "append" | "extend"), [value]
            ):
                store(node, target, value, False)
            case ast.AugAssign(target, ast.Sub(), value):
                store(node, target, ast.copy_location(ast.BinOp(target, ast.Sub(), value), node), True)
            case ast.Expr(ast.Call(ast.Attribute(target, "sub_")) as call):
                store(node, target, call, True)
    return stores


def last_value(name: ast.Name) -> ast.expr | None:
    """Returns what `last_assigned` does, but also follows `a, b = x, y`."""
    names = (node for node in nodes_in(enclosing_function(name), ast.Name) if node.id == name.id)
    stores = [node for node in names if isinstance(node.ctx, ast.Store) and node.lineno < name.lineno]
    store = max(stores, key=lambda node: node.lineno, default=None)
    targets = parent(store) if store else None
    match parent(targets) if targets else None:
        case ast.Assign([ast.Tuple(left)], ast.Tuple(right)) as statement if (statement.end_lineno or 0) < name.lineno:
            if store in left and len(left) == len(right):
                return right[left.index(store)]
    return last_assigned(name)


@lru_cache(maxsize=4096)
def last_assigned(name: ast.Name) -> ast.expr | None:
    """Returns the value of the last plain assignment to the variable above this use, in the same function."""
    earlier: list[ast.Assign] = [
        node
        for node in nodes_in(enclosing_function(name), ast.Assign)
        if (node.end_lineno or 0, node.end_col_offset or 0) <= (name.lineno, name.col_offset)
        and any(isinstance(target, ast.Name) and target.id == name.id for target in node.targets)
    ]
    return max(earlier, key=lambda node: (node.lineno, node.col_offset)).value if earlier else None
