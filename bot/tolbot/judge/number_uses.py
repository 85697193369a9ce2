"""What else a number in test code may bear on, read from the source. Results show only the checks that ran."""

import ast
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tolbot.judge.python_source import PythonSource
from tolbot.model.checks import Check

Function = ast.FunctionDef | ast.AsyncFunctionDef
_TOLERANCE_KEYWORD = re.compile(r".*tol.*|abs|rel|delta|prec\w*|multiplier", re.IGNORECASE)
_CONTAINERS = (ast.Dict, ast.Tuple, ast.List, ast.Starred, ast.BoolOp, ast.IfExp)


class Part(NamedTuple):
    """A statement of a module, or of a class in it."""

    node: ast.stmt
    classes: tuple[str, ...]

    @property
    def names(self) -> set[str]:
        """Those under which other parts can use it."""
        return {self.node.name} if isinstance(self.node, Function) else _bound(self.node)


def parts_of(body: list[ast.stmt], classes: tuple[str, ...] = ()) -> Iterator[Part]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from parts_of(node.body, (*classes, node.name))
        elif isinstance(node, ast.If):
            yield from parts_of([*node.body, *node.orelse], classes)
        else:
            yield Part(node, classes)


def parts_reached(source: PythonSource, number: ast.AST | None, names: Collection[str] = ()) -> list[Part]:
    """The part that holds `number`, those that mention `names`, and all that mention one of these in turn."""
    parts = list(parts_of(source.tree.body))
    users: dict[object, list[Part]] = {}
    for part in parts:
        for key in {node if node is number else _mention(node) for node in ast.walk(part.node)} - {None}:
            users.setdefault(key, []).append(part)
    reached: dict[Part, None] = {}
    pending: list[object] = [number, *names]
    while pending:
        for part in users.pop(pending.pop(), ()):
            if part not in reached:
                reached[part] = None
                pending += part.names
    return list(reached)


def stray_use(source: PythonSource, number: ast.Constant, checks: Collection[Check]) -> int | None:
    """A line where the value serves as something else than a tolerance, as in `eps=TOL` or `10 * TOL`.

    `checks` are those of this file that are known to take the number.
    """
    functions = {part.node.name for part in parts_of(source.tree.body) if isinstance(part.node, Function)}
    pending: list[ast.expr] = [number]
    seen = set(pending)
    while pending:
        use = pending.pop()
        value, taker = _carried(source, use)
        if any(check.limit and check.limit.start <= (use.lineno, use.col_offset) < check.limit.end for check in checks):
            continue
        if names := _receivers(value, taker):
            ancestors = _ancestors(source, taker)
            scope = next((node for node in ancestors if isinstance(node, Function)), source.tree)
            loads = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load)
            found = [node for node in loads if node.id in names and node not in seen]
            seen.update(found)
            pending += found
        elif use is not number and not _is_tolerance(taker, functions, checks):
            return use.lineno
    return None


def _mention(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.arg(name) | ast.alias(name):
            return name
    return None


def _bound(node: ast.AST) -> set[str]:
    stored = {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {n.asname for n in ast.walk(node) if isinstance(n, ast.alias) and n.asname}


def _ancestors(source: PythonSource, node: ast.AST) -> Iterator[ast.AST]:
    while node in source.parents:
        node = source.parents[node]
        yield node


def _carried(source: PythonSource, node: ast.AST) -> tuple[ast.AST, ast.AST]:
    """The widest expression that passes the value on unchanged, and what takes it from there."""
    while True:
        match outer := source.parents[node]:
            case ast.Subscript(value) if value is node:
                node = outer
            case ast.Attribute(_, "get") | ast.keyword() if _is_container_call(source.parents[outer]):
                node = source.parents[outer]
            case _ if isinstance(outer, _CONTAINERS) or _is_container_call(outer):
                node = outer
            case _:
                return node, outer


def _is_container_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _mention(node.func) in ("get", "dict", "float", "param")


def _receivers(value: ast.AST, taker: ast.AST) -> set[str]:
    """The variables that get the value."""
    match taker:
        case ast.Assign(targets):
            return {name for target in targets for name in _bound(target)}
        case ast.AnnAssign(target) | ast.For(target):
            return _bound(target)
        case ast.arguments():
            defaults = [
                *zip((*taker.posonlyargs, *taker.args)[::-1], taker.defaults[::-1], strict=False),
                *zip(taker.kwonlyargs, taker.kw_defaults, strict=True),
            ]
            return {parameter.arg for parameter, default in defaults if default is value}
    return set()


def _is_tolerance(taker: ast.AST, functions: Collection[str], checks: Collection[Check]) -> bool:
    match taker:
        case ast.keyword(name):
            return name is None or _TOLERANCE_KEYWORD.fullmatch(name) is not None
        case ast.Call(function):
            lines = range(taker.lineno, (taker.end_lineno or taker.lineno) + 1)
            return _mention(function) in (*functions, "parametrize") or any(check.line in lines for check in checks)
    return isinstance(taker, ast.FormattedValue)
