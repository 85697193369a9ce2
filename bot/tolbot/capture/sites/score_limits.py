"""Reads from the source whether an inequality holds a measured number against a constant limit."""

import ast
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.differences import Context, reads_a_clock, subtractions_in
from tolbot.capture.sites.expressions import expanded_nodes, last_value, looks_like_error
from tolbot.capture.sites.result_use import ResultUse, result_use
from tolbot.capture.sites.stored_operands import StoredOperands, values_of
from tolbot.capture.sites.syntax import (
    callee,
    enclosing_function,
    is_a_range,
    is_an_assertion,
    nodes_in,
    ordered_sides,
    parent,
    position_of,
)

# Words for a duration, a rate or a size, which may come from a server's report, and calls that draw a random number.
_RESOURCES = re.compile(
    r"(?<![a-z])(times?(?!_(?!(to|per|taken|cost|spent)(?![a-z]))[a-z]{3})|p(50|9\d)|elapsed|duration|sec(ond)?s?|[mun]s|latenc(y|ies)|ttft|tpot|itl|throughput|speed(up)?"
    r"|[qtf]ps|[gt]?flops|bandwidth|mem(ory)?|bytes|[gm]i?b)(?![a-z])|^(randn?|random|uniform|gauss)$"
)
_MAX_STEPS = 4


class Step(NamedTuple):
    """One step of arithmetic with a constant, on the measured side of an inequality."""

    inner: ast.expr
    operator: type[ast.operator]
    constant: ast.expr
    # It is `constant - inner`.
    negates: bool


class ScoreLimit(NamedTuple):
    """An inequality between a measured number and a constant."""

    measured: ast.expr
    limit: ast.expr
    # What is done to the score on the measured side, as in `accuracy + MARGIN > 0.9`. The last step comes first.
    steps: list[Step]
    # As in `Inequality`.
    flipped: bool
    negated: bool
    # The source shows that the limit is typed in or loaded.
    is_stored: bool
    # Unless it is a bound, this is a difference that must be large, a training loss or a duration.
    is_an_error: bool


def score_limit_at(node: ast.AST | None, link: int, context: Context, code_kinds: CodeKinds) -> ScoreLimit | None:
    """Parses an inequality, or one `link` of a range. Returns None unless it is asserted and one side is constant."""
    sides = ordered_sides(_link_of(node, link) if isinstance(node, ast.Compare) and is_a_range(node) else node)
    if node is None or sides is None:
        return None
    required = (ResultUse.ASSERTED, ResultUse.RETURNED)
    negated = not (is_an_assertion(node) or result_use(node) in required)
    if negated and result_use(node, False) not in required:
        return None

    def is_stored(part: ast.expr) -> bool:
        return all(_is_stored(term, context, code_kinds) for term in terms_of(part))

    def is_constant(part: ast.expr) -> bool:
        return is_configured(part, context, code_kinds)

    middle = node.comparators[0] if isinstance(node, ast.Compare) and is_a_range(node) else None
    constants = [side for side in sides if side is not middle and is_constant(side)]
    if not constants:
        return None
    limit = max(constants, key=lambda side: (plainness(side), is_stored(side), position_of(side)))
    flipped = limit is sides[0]
    measured = sides[flipped]
    steps = list(_steps_in(measured, is_constant))
    if is_a_resource(measured, context) or is_a_resource(steps[-1].inner if steps else measured, context):
        return None
    is_an_error = looks_like_error(measured) or any(s and not s.signed for s in subtractions_in(measured, context))
    return ScoreLimit(measured, limit, steps, flipped, negated, is_stored(limit), is_an_error)


def _steps_in(node: ast.expr, is_constant: Callable[[ast.expr], bool]) -> Iterator[Step]:
    """Yields the steps of linear arithmetic with constants that lead to a value, the last one first."""
    for _ in range(_MAX_STEPS):
        step = parts[0] if isinstance(node, ast.Name) and (parts := parts_of(node)) else node
        if not (isinstance(step, ast.BinOp) and isinstance(step.op, ast.Add | ast.Sub | ast.Mult | ast.Div)):
            return
        left, right = ((is_constant(side), plainness(side)) for side in (step.left, step.right))
        constant_is_first = left > right
        if left == right or not max(left, right)[0] or (constant_is_first and isinstance(step.op, ast.Div)):
            return
        node, constant = (step.right, step.left) if constant_is_first else (step.left, step.right)
        yield Step(node, type(step.op), constant, constant_is_first and isinstance(step.op, ast.Sub))


def is_configured(node: ast.expr, context: Context, code_kinds: CodeKinds, steps: int = 2 * _MAX_STEPS) -> bool:
    """Returns whether a value is stored, or is looked up in what the test was given, and not computed as it runs.

    Limits often arrive through a table of models or an attribute of a subclass, where the source can't be followed.
    """
    if _is_stored(node, context, code_kinds):
        return True
    sources = _sources(node, context) if steps else None
    return sources is not None and all(is_configured(*source, code_kinds, steps - 1) for source in sources)


def _is_stored(node: ast.expr, context: Context, code_kinds: CodeKinds) -> bool:
    stored = StoredOperands(code_kinds, ast.Constant(None))
    return stored.is_stored(node, context) and not stored.loads_a_temporary_file


def _sources(node: ast.expr, context: Context) -> list[tuple[ast.expr, Context]] | None:
    """Returns the expressions that a value is taken from, as far as they show. None means that it is computed."""
    parts: list[ast.expr]
    match node:
        case ast.Attribute(ast.Name("self" | "cls"), name):
            own_class = parent(enclosing_function(node)) or node
            stores = (n for n in nodes_in(own_class, ast.Attribute) if n.attr == name)
            parts = [held.value for n in stores if isinstance(held := parent(n), ast.Assign) and n in held.targets]
        case ast.Attribute(owner) | ast.Subscript(owner) | ast.Call(ast.Attribute(owner, "get" | "items" | "values")):
            parts = [owner]
        case ast.Call(ast.Name("getattr" | "float"), [first, *_]):
            parts = [first]
        case ast.BinOp() | ast.UnaryOp():
            parts = parts_of(node)
        case ast.IfExp(_, first, second) | ast.BoolOp(values=[first, second]):
            parts = [first, second]
        case ast.Name(name):
            if not (parts := values_of(node)) and name in context.arguments:
                return [context.arguments[name]]
            if not parts and _is_a_fixture(node):
                return None
        case _:
            return None
    return [(part, context) for part in parts]


def _is_a_fixture(name: ast.Name) -> bool:
    """Returns whether the variable is a parameter of a test that no `parametrize` of its own fills."""
    test = enclosing_function(name)
    if not isinstance(test, ast.FunctionDef | ast.AsyncFunctionDef) or not test.name.startswith("test"):
        return False
    named = " ".join(
        ast.unparse(mark.args[0]) for mark in test.decorator_list if isinstance(mark, ast.Call) and mark.args
    )
    return name.id in {a.arg for a in test.args.args} - {"self", "cls", *re.findall(r"\w+", named)}


def plainness(constant: ast.expr) -> tuple[bool, ...]:
    """Returns a key that is greater for the likelier limit. A score that is read from a file looks constant too."""
    nodes = list(expanded_nodes(last_value(constant) or constant if isinstance(constant, ast.Name) else constant))
    return isinstance(constant, ast.Constant), *(not any(isinstance(n, k) for n in nodes) for k in (ast.Call, ast.Div))


def is_a_resource(measured: ast.expr, context: Context) -> bool:
    """Returns whether the number is a duration, a rate, an amount of memory or a draw, by its arithmetic or names."""
    names = (_last_name(term) for term in (measured, *terms_of(measured)))
    return reads_a_clock(measured, context, set()) or any(_RESOURCES.search(name.lower()) for name in names)


def terms_of(node: ast.expr, steps: int = _MAX_STEPS) -> Iterator[ast.expr]:
    """Yields the operands of a piece of arithmetic from left to right, through variables that hold more of it."""
    if parts := parts_of(node, steps):
        for part in parts:
            yield from terms_of(part, steps - isinstance(node, ast.Name))
    else:
        yield node


def parts_of(node: ast.expr, steps: int = _MAX_STEPS) -> list[ast.expr]:
    """Returns the operands of one step of arithmetic, or the arithmetic that a variable holds."""
    match node:
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.UnaryOp(ast.USub(), operand):
            return [operand]
        case ast.Name() if steps and isinstance(value := last_value(node), ast.BinOp):
            return [value]
    return []


def _link_of(chain: ast.Compare, link: int) -> ast.Compare:
    operands = [chain.left, *chain.comparators]
    return ast.Compare(operands[link], [chain.ops[link]], [operands[link + 1]])


def _last_name(node: ast.expr) -> str:
    """Returns the name that says what a value is: its variable, attribute, key or function."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            held = last_value(node) if isinstance(node, ast.Name) else None
            return f"{name} {_last_name(held) if isinstance(held, ast.Subscript | ast.Attribute) else ''}"
        case ast.Subscript(container):
            return _last_name(container)
        case ast.Call(args=[first]) if callee(node) in ("float", "mean", "median", "max", "min", "sum"):
            return _last_name(first)
    return callee(node)
