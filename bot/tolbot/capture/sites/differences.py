"""Follows a bound's metric back through the source to the subtractions that it measures, ignoring variable names."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from tolbot.capture.sites.check_names import parameters_filled
from tolbot.capture.sites.expressions import expanded_nodes, is_magnitude, possible_values, without_conversions
from tolbot.capture.sites.metric_scales import Scope, function_named
from tolbot.capture.sites.syntax import callee, definition_of, enclosing_function, nodes_in, running_node
from tolbot.numerics.thresholds import MAX_METRIC_CALL_DEPTH

_SUBTRACTS = re.compile(r"sub_?|subtract")
_DISTANCES = re.compile(r"(pairwise_)?dist(ance)?|(mse|(smooth_)?l1|huber)_loss|mean_(squared|absolute)_error")
_REDUCES = re.compile(r"(nan|a)?(max|mean)|f?sum|std|var|median|quantile|percentile|average")
# Calls that pass an error on: conversions, moves, and functions that keep zero at zero or only change its unit.
_PASSES_ON = re.compile(
    r"item|tolist|float(32|64)?|double|half|to|type(_as)?|astype|cpu|detach|numpy|clone|copy|contiguous|flatten|ravel"
    r"|view|reshape|(un)?squeeze|(as_?)?(array|tensor)|list|tuple|sorted|values|items|stack|cat|concatenate|maximum|a?min"
    r"|sqrt|round|clamp(_min|_max)?|clip|relu|nan_to_num|masked_fill|where|div|mul|log10|hypot|topk|map"
)
_CLOCKS = re.compile(
    r"(time\.)?(time|perf_counter|monotonic|process_time)(_ns)?|(timeit\.)?(timeit|default_timer)|(.*\.)?do_bench"
    r"|.*\.(elapsed_time|total_seconds|(max_)?memory_(allocated|reserved)|memory_info|get_traced_memory|getrusage)"
)
_MAKES_A_NUMBER = re.compile(r"float|list|dict|math|np|numpy|torch")


class Context(NamedTuple):
    """The function that holds an expression: its variables, its file, and what its caller passed."""

    scope: Scope
    filename: str
    arguments: Mapping[str, tuple[ast.expr, "Context"]] = {}
    depth: int = 0

    def entering(self, call: ast.Call, function: Any) -> "Context":
        """Returns the context inside the function or running frame that `call`, made in this context, entered."""
        running = isinstance(function, FrameType)
        code = function.f_code if running else function.__code__
        given = dict(zip(parameters_filled(call, code), call.args, strict=False))
        given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
        scope = scope_of(function) if running else function.__globals__.get
        return Context(scope, code.co_filename, {name: (node, self) for name, node in given.items()}, self.depth + 1)


class Subtraction(NamedTuple):
    """One subtraction that a bound's metric measures."""

    node: ast.BinOp | ast.Call
    filename: str
    # Its operands, as they are written in the outermost function that shows them.
    operands: tuple[ast.expr, ast.expr]
    # The steps that then subtract from its magnitude, as an `rtol` term does, or divide it. The outermost comes first.
    adjustments: tuple[ast.BinOp, ...]
    # No `abs`, square or norm is taken of it, so the metric may be negative.
    signed: bool
    # It is a difference of clock readings or of memory in use.
    is_a_resource: bool
    # It may be sliced or masked on its way to the metric.
    selected: bool
    # The expressions that lead from the metric to it.
    route: tuple[ast.AST, ...]

    @property
    def allowances(self) -> list[ast.BinOp]:
        """The adjustments that subtract a term, such as `rtol * abs(b)`."""
        return [step for step in self.adjustments if isinstance(step.op, ast.Sub)]


class _Path(NamedTuple):
    """What lies between the metric and an expression."""

    # Each expression's result, cached for the whole walk. Without it a chain of reassignments takes exponential time.
    known: dict[object, list["Subtraction | None"]]
    magnitude: bool = False
    reduced: bool = False
    # Under a logarithm, the error may be the divisor.
    logarithm: bool = False
    adjustments: tuple[ast.BinOp, ...] = ()
    selected: bool = False
    route: tuple[ast.AST, ...] = ()


def scope_of(frame: FrameType) -> Scope:
    """Returns a function that looks up the frame's variables without keeping them alive."""
    code = frame.f_code
    local_names = code.co_varnames + code.co_cellvars + code.co_freevars

    def value_of(name: str) -> Any:
        if name not in local_names:
            return frame.f_globals.get(name)
        variables = frame.f_locals
        value = variables.get(name)
        # Before Python 3.13 `f_locals` is a copy, which would keep every variable alive past a `del`. It is emptied,
        # unless something holds it besides the frame and this function, as after `locals()`.
        if type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(variables) <= 3:
            for local_name in local_names:
                variables.pop(local_name, None)
        return value

    return value_of


def context_of(frame: FrameType) -> Context:
    """Returns the context of a running frame, with the arguments that its caller passed."""
    caller = frame.f_back
    if caller and isinstance(call := running_node(caller), ast.Call) and callee(call) == frame.f_code.co_name:
        return Context(scope_of(caller), caller.f_code.co_filename).entering(call, frame)
    return Context(scope_of(frame), frame.f_code.co_filename)


def uses_a_parameter(metric: ast.expr) -> bool:
    """Returns whether the metric is passed to its function, so that what it measures depends on the caller."""
    function = enclosing_function(metric)
    parameters = {node.arg for node in ast.walk(getattr(function, "args", metric)) if isinstance(node, ast.arg)}
    return any(isinstance(part, ast.Name) and part.id in parameters for part in expanded_nodes(metric))


def subtractions_in(metric: ast.AST, context: Context) -> list[Subtraction | None]:
    """Returns the subtractions that the metric measures. None marks another term that may be any kind of error."""
    found = _follow(metric, context, _Path({}))
    return found if any(found) else []


def _follow(node: ast.AST, context: Context, path: _Path) -> list[Subtraction | None]:
    key = node, context.depth, path.magnitude, path.reduced, path.logarithm
    if key not in path.known:
        path.known[key], path = [], path._replace(route=(*path.route, node))
        path.known[key] = list(
            {subtraction and subtraction.node: subtraction for subtraction in _step(node, context, path)}.values()
        )
    return path.known[key]


def _step(node: ast.AST, context: Context, path: _Path) -> Iterator[Subtraction | None]:
    match node:
        case ast.Name():
            yield from _follow_terms(_held_by(node, context), path)
        case ast.Call():
            yield from _follow_call(node, context, path)
        case ast.BinOp():
            yield from _follow_arithmetic(node, context, path)
        case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items):
            yield from _follow_terms([(item, context) for item in items], path)
        case ast.IfExp(_, first, second):
            yield from _follow_terms([(first, context), (second, context)], path)
        case ast.Subscript(ast.Name() as name, ast.Constant(key)) if item := _item(possible_values(name), key):
            yield from _follow(item, context, path)
        case ast.Subscript(inner):
            yield from _follow(inner, context, path._replace(selected=True))
        case (
            ast.UnaryOp(ast.USub(), inner)
            | ast.Starred(inner)
            | ast.NamedExpr(_, inner)
            | ast.ListComp(inner)
            | ast.GeneratorExp(inner)
            | ast.DictComp(_, inner)
            | ast.Attribute(inner, "values" | "data" | "T" | "real")
        ):
            yield from _follow(inner, context, path)


def _item(values: list[ast.expr], key: object) -> ast.expr | None:
    """Returns the item under this key, if `values` is a single dict literal."""
    match values:
        case [ast.Dict(keys, items)]:
            return next(
                (item for item_key, item in zip(keys, items, strict=True) if getattr(item_key, "value", ...) == key),
                None,
            )
    return None


def _held_by(name: ast.Name, context: Context) -> list[tuple[ast.expr, Context]]:
    """Returns the expressions that a variable may hold: those assigned to it, or else the caller's argument."""
    assigned = [(value, context) for value in possible_values(name)]
    return assigned or list(filter(None, [context.arguments.get(name.id)]))


def _follow_terms(terms: list[tuple[ast.expr, Context]], path: _Path) -> Iterator[Subtraction | None]:
    """Follows expressions that are combined or added, or of which any one may be the value."""
    followed = [(_follow(term, context, path), _is_literal(term, context)) for term, context in terms]
    for found, is_literal in followed if any(found for found, _ in followed) else ():
        yield from found or ([] if is_literal else [None])


def _is_literal(term: ast.expr, context: Context) -> bool:
    """Returns whether the term is an empty container or a literal number, such as an epsilon or a maximum's start."""
    if isinstance(term, ast.Name):
        return all(isinstance(value, ast.Constant) for value, _ in _held_by(term, context))
    return not any(isinstance(part, ast.Name) and not _MAKES_A_NUMBER.fullmatch(part.id) for part in ast.walk(term))


def _follow_arithmetic(node: ast.BinOp, context: Context, path: _Path) -> Iterator[Subtraction | None]:
    left, right = node.left, node.right
    adjusted = path._replace(adjustments=(*path.adjustments, node))
    match node.op:
        case ast.Sub() if path.magnitude:
            ratio = isinstance(left, ast.BinOp) and isinstance(left.op, ast.Div) and getattr(right, "value", 0) == 1
            yield _make_subtraction(left if ratio and isinstance(left, ast.BinOp) else node, context, path)
        case ast.Sub() if path.reduced and not _is_an_allowance(right):
            yield from () if isinstance(left, ast.Constant) else [_make_subtraction(node, context, path)]
        case ast.Sub():
            inner = [*_follow(left, context, adjusted._replace(reduced=False))]
            yield from inner if any(inner) else _follow(right, context, path._replace(reduced=False))
        case ast.Div():
            yield from _follow(left, context, adjusted._replace(reduced=False))
            yield from _follow(right, context, path._replace(reduced=False)) if path.logarithm else ()
        case ast.Pow():
            yield from _follow(left, context, path._replace(magnitude=getattr(right, "value", 0) == 2, reduced=False))
        case ast.Mult() if ast.dump(left) == ast.dump(right):
            yield from _follow(left, context, path._replace(magnitude=True))
        case ast.Mult():
            masked = path.selected or not any(isinstance(factor, ast.Constant) for factor in (left, right))
            for factor in (left, right):
                yield from _follow(factor, context, path._replace(reduced=False, selected=masked))
        case ast.Add():
            yield from _follow_terms([(left, context), (right, context)], path._replace(magnitude=False, reduced=False))


def _is_an_allowance(term: ast.expr) -> bool:
    """Returns whether the term is a number, or a scaled magnitude such as `rtol * b.abs()`."""
    values = possible_values(term) if isinstance(term, ast.Name) else [term]
    scaled = (value for value in values if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult | ast.Add))
    is_literal = bool(values) and all(isinstance(value, ast.Constant) for value in values)
    return is_literal or any(is_magnitude(part) for value in scaled for part in expanded_nodes(value, 1))


def _follow_call(call: ast.Call, context: Context, path: _Path) -> Iterator[Subtraction | None]:
    name, operands = callee(call), call_operands(call)
    # A difference that a function returns is its result and not an error, unless the function takes its magnitude.
    if found := list(_follow_terms(returned_by(call, context), path._replace(magnitude=False, reduced=False))):
        yield from found
        return
    subtracts = _SUBTRACTS.fullmatch(name) and (path.magnitude or path.reduced)
    if len(operands) > 1 and (subtracts or _DISTANCES.fullmatch(name)):
        yield _make_subtraction(call, context, path._replace(magnitude=path.magnitude or not subtracts))
    elif is_magnitude(call) or _REDUCES.fullmatch(name) or _PASSES_ON.fullmatch(name):
        path = path._replace(
            magnitude=path.magnitude or is_magnitude(call),
            reduced=path.reduced or _REDUCES.fullmatch(name) is not None,
            logarithm=path.logarithm or name == "log10",
            selected=path.selected or name in ("where", "masked_fill"),
        )
        joined = name in ("maximum", "hypot") or (name in ("max", "min") and isinstance(call.func, ast.Name))
        terms = operands if joined else operands[1:] if name in ("where", "map") else operands[:1]
        if name == "where" and len(operands) > len(call.args):
            terms = [operands[0], *operands[2:]]
        yield from _follow_terms([(term, context) for term in terms], path)


def returned_by(call: ast.Call, context: Context) -> list[tuple[ast.expr, Context]]:
    """Returns the expressions that the called function may return, unless it belongs to torch or numpy."""
    function = function_named(call, context.scope) if context.depth < MAX_METRIC_CALL_DEPTH else None
    if function is None or str(function.__module__).startswith(("torch.", "numpy")):
        return []
    definition, inside = definition_of(function.__code__), context.entering(call, function)
    returns = nodes_in(definition, ast.Return) if definition else ()
    return [(node.value, inside) for node in returns if node.value]


def call_operands(call: ast.Call) -> list[ast.expr]:
    """Returns the call's positional arguments, preceded by the tensor if it calls a method."""
    if not isinstance(call.func, ast.Attribute):
        return call.args
    is_module_function = re.fullmatch(r"(torch|th|np|numpy|math|F|statistics)(\.\w+)*", ast.unparse(call.func.value))
    return call.args if is_module_function else [call.func.value, *call.args]


def _make_subtraction(node: ast.BinOp | ast.Call, context: Context, path: _Path) -> Subtraction:
    left, right = (node.left, node.right) if isinstance(node, ast.BinOp) else call_operands(node)[:2]
    operands = _outermost(left, context), _outermost(right, context)
    is_a_resource = any(reads_a_clock(operand, context, set()) for operand in (left, right))
    adjustments = tuple(step for step in path.adjustments if enclosing_function(step) is enclosing_function(node))
    signed = not path.magnitude
    return Subtraction(node, context.filename, operands, adjustments, signed, is_a_resource, path.selected, path.route)


def _outermost(operand: ast.expr, context: Context) -> ast.expr:
    """Returns the operand as the outermost caller wrote it, following parameters back to their arguments."""
    given = context.arguments.get(getattr(without_conversions(operand), "id", ""))
    return _outermost(*given) if given else operand


def reads_a_clock(node: ast.AST, context: Context, seen: set[ast.AST]) -> bool:
    """Returns whether the expression is Python arithmetic on a clock or a memory counter."""
    if node in seen:
        return False
    seen.add(node)
    inner: list[tuple[ast.AST, Context]] = []
    match node:
        case ast.Call(function, arguments):
            if _CLOCKS.fullmatch(ast.unparse(function)):
                return True
            inner += ((a, context) for a in arguments if _REDUCES.fullmatch(callee(node)) or callee(node) == "min")
            inner += returned_by(node, context)
        case ast.Name():
            inner += _held_by(node, context)
        case ast.BinOp() | ast.Subscript() | ast.Attribute():
            inner = [(child, context) for child in ast.iter_child_nodes(node)]
    return any(reads_a_clock(*pair, seen) for pair in inner)
