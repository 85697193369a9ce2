"""Follows a tolerance back through variables, arguments and parameter lists, to the number that a person would edit."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from tolbot.capture.sites.check_names import parameters_filled
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.syntax import callee, enclosing_function, node_at, nodes_in, parent
from tolbot.model.spans import SourceSpan

_MAX_STEPS = 8
# (code, running instruction, file) of a frame, then of its callers in test code. Equal code may come from two files.
Calls = tuple[tuple[CodeType, int, str], ...]
_ASSIGNMENTS = ast.Assign, ast.AnnAssign, ast.For


class LiteralSources(NamedTuple):
    """The literals in test code that a tolerance comes from."""

    # The literal that the expression's value comes from, if exactly one has that value.
    number: SourceSpan | None
    # Otherwise, the literals that may contribute to the value.
    leans_on: tuple[SourceSpan, ...] = ()


def calls_of(frames: Iterable[FrameType]) -> Calls:
    return tuple((frame.f_code, frame.f_lasti, frame.f_code.co_filename) for frame in frames)


@lru_cache(maxsize=4096)
def follow_to_literals(expression: ast.expr, value: float, calls: Calls, code_kinds: CodeKinds) -> LiteralSources:
    """Finds the literals behind an expression that runs in the first frame of `calls` and has `value` there."""
    sources = dict.fromkeys(_sources(expression, calls, _MAX_STEPS, unchanged=True))
    found = [(node, file) for node, file, unchanged in sources if unchanged and node.value == value]
    if len(found) == 1:
        return LiteralSources(span_of(*found[0], code_kinds))
    # A number in the expression itself cannot be shared with another check.
    computed = [(n, file) for n, file, unchanged in sources if not unchanged and n not in ast.walk(expression)]
    return LiteralSources(None, tuple(span_of(*literal, code_kinds) for literal in dict.fromkeys((*found, *computed))))


@lru_cache(maxsize=4096)
def dict_literal_behind(lookup: ast.Subscript) -> ast.Dict | None:
    """Returns the dict literal that `NAME[key]` reads, if the function or its module assigns only that to the name."""
    if not isinstance(name := lookup.value, ast.Name):
        return None
    function = module = enclosing_function(name)
    while outer := parent(module):
        module = outer
    if any(isinstance(node, ast.arg) and node.arg == name.id for node in nodes_in(function)):
        return None
    found = list(assigned(name.id, nodes_in(function, _ASSIGNMENTS)))
    found = found or list(assigned(name.id, ast.iter_child_nodes(module)))
    return found[0] if len(found) == 1 and isinstance(found[0], ast.Dict) else None


def span_of(node: ast.expr, filename: str, code_kinds: CodeKinds) -> SourceSpan:
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    on_one_line = linecache.getline(filename, start[0]).encode()[start[1] : end[1]].decode(errors="replace")
    return SourceSpan(
        code_kinds.relative(filename), start, end, on_one_line if start[0] == end[0] else ast.unparse(node)
    )


def _sources(node: ast.AST, calls: Calls, steps: int, unchanged: bool) -> Iterator[tuple[ast.Constant, str, bool]]:
    """Yields each literal behind the node, its file, and whether its value arrives unchanged.

    It does if only choices and containers lie between, and no arithmetic.
    """
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            yield node, calls[0][2], unchanged
        case ast.Name() if steps:
            for source, its_calls in _bindings(node, calls):
                yield from _sources(source, its_calls, steps - 1, unchanged)
        case ast.BinOp(left, _, right):
            for term in (left, right):
                yield from _sources(term, calls, steps, False)
        case ast.Call(ast.Name("max" | "min"), terms):
            for term in terms:
                yield from _sources(term, calls, steps, False)
        case _:
            for choice in _choices(node):
                yield from _sources(choice, calls, steps, unchanged)


def _choices(node: ast.AST) -> list[ast.expr]:
    """Returns the expressions that a conditional, a container or a lookup may pass on unchanged."""
    match node:
        case ast.IfExp(body=body, orelse=orelse):
            return [body, orelse]
        case ast.Dict(values=items) | ast.BoolOp(values=items) | ast.Tuple(items) | ast.List(items):
            return items
        case ast.Subscript(container) | ast.Starred(container):
            return [container]
        case ast.Call(ast.Attribute(container, "get"), arguments):
            return [container, *arguments[1:]]
        case ast.Call(args=arguments, keywords=keywords) if callee(node) in ("dict", "param", "float"):
            return [*arguments, *(keyword.value for keyword in keywords)]
    return []


def _bindings(name: ast.Name, calls: Calls) -> list[tuple[ast.expr, Calls]]:
    """Returns what the variable may have been assigned: in its function, as an argument, or else in its module."""
    function = enclosing_function(name)
    found = [(value, calls) for value in assigned(name.id, nodes_in(function, _ASSIGNMENTS))]
    if isinstance(function, ast.FunctionDef) and name.id in (a.arg for a in nodes_in(function.args, ast.arg)):
        return found + _arguments(name.id, function, calls)
    module = function
    while outer := parent(module):
        module = outer
    return found or [(value, calls) for value in assigned(name.id, ast.iter_child_nodes(module))]


def assigned(name: str, nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        match node:
            case ast.Assign(targets, value) if any(_binds(target, name) for target in targets):
                yield _unpacked_value(name, targets[0], value)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value) if _binds(target, name):
                yield value


def _binds(target: ast.expr, name: str) -> bool:
    if isinstance(target, ast.Name):
        return target.id == name
    return any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(target))


def _unpacked_value(name: str, target: ast.expr, value: ast.expr) -> ast.expr:
    """Returns the part of `value` that `a, b = x, y` assigns to `name`, or else all of it."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        return next(
            (part for element, part in zip(target.elts, value.elts, strict=True) if _binds(element, name)), value
        )
    return value


def _arguments(name: str, function: ast.FunctionDef, calls: Calls) -> list[tuple[ast.expr, Calls]]:
    """Returns what a parameter got: the caller's argument, else its `parametrize` values, else its default."""
    call = node_at(*calls[1][:2]) if len(calls) > 1 else None
    if isinstance(call, ast.Call):
        given = dict(zip(parameters_filled(call, calls[0][0]), call.args, strict=False))
        given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
        if name in given:
            return [(given[name], calls[1:])]
        if "" in given or any(isinstance(argument, ast.Starred) for argument in call.args):
            return []
    listed, parameters = parametrized(name, function), function.args
    defaults = [
        *zip((*parameters.posonlyargs, *parameters.args)[::-1], parameters.defaults[::-1], strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    return [(value, calls) for value in listed or (d for p, d in defaults if d and p.arg == name)]


def parametrized(name: str, function: ast.FunctionDef) -> list[ast.expr]:
    """Returns the values that the function's `parametrize` marks give to a parameter."""
    marks = (mark for mark in function.decorator_list if isinstance(mark, ast.Call) and callee(mark) == "parametrize")
    return [value for mark in marks if len(mark.args) > 1 for value in _column(name, *mark.args[:2])]


def _column(name: str, header: ast.expr, rows: ast.expr) -> list[ast.expr]:
    """Returns the values that `pytest.mark.parametrize(header, rows)` gives to `name`."""
    texts = (str(node.value) for node in ast.walk(header) if isinstance(node, ast.Constant))
    names = ",".join(texts).replace(" ", "").split(",")
    if name not in names:
        return []
    if len(names) == 1 or not isinstance(rows, ast.List | ast.Tuple):
        return [rows]
    return [cells[names.index(name)] for cells in map(_choices, rows.elts) if len(cells) >= len(names)]
