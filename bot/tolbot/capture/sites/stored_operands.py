"""Finds the operand of a check that is stored: typed into test code, or loaded from a file."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import resolve_name
from inspect import isclass
from pathlib import Path
from types import FrameType, ModuleType

from tolbot.capture.sites import check_names
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.differences import Context, call_operands, returned_by, scope_of
from tolbot.capture.sites.expressions import identifiers_of, possible_values
from tolbot.capture.sites.literals import assigned, parametrized
from tolbot.capture.sites.metric_scales import function_named
from tolbot.capture.sites.syntax import (
    ancestors,
    callee,
    enclosing_function,
    nodes_in,
    nodes_of,
    parent,
    position_of,
    running_node,
)

# Calls that pass their first operand's values on: constructors, conversions, views and look-ups.
_KEEPS_VALUES = re.compile(
    r"(as_?)?(tensor|array)|\w*Tensor|new_tensor|from_numpy|b?float\d*|double|half|long|int|to|type(_as)?|astype|cpu|cuda|npu|numpy"
    r"|item|tolist|detach|clone|copy|contiguous|view(_as)?|reshape|flatten|ravel|(un)?squeeze|t|transpose|permute|repeat"
    r"|expand(_as)?|stack|cat|concatenate|list|tuple|approx|get|items|values|Expectations|get_expectation"
)
_LOADS = re.compile(r"(safe_)?loads?(txt|_file|_(hf_)?numpy|_pt|_image)?|(gen)?from(txt|file)|read_csv|imread")
# What a test loads from such a place, it has saved itself.
_TEMPORARY = re.compile(r"(?<![a-z])te?mp(dir|file|path)?(?![a-z])|temporary|mk[ds]temp|bytesio|dumps")
_MAKES_A_PATH = re.compile(r"Path|str|join(path)?|dirname|with_(name|suffix)|resolve")
_OPERAND_NAMES = ("actual", "input", "a", "x", "first"), ("expected", "desired", "other", "b", "y", "second")
# A factor that only changes the unit of stored values.
_UNITS = {255, *(float(f"1e{power}") for power in range(-12, 13))}
_ONLY_READS = re.compile(
    r"(?i).*(assert|close|equal).*|abs|len|zip|enumerate|print|format|str|repr|.*_like|norm|a?max|a?min"
)
# An operand is followed through this many variables, attributes and calls.
_MAX_STEPS, _NAMED = 12, (ast.Name, ast.Attribute, ast.Call)
Source = tuple[ast.expr, Context]


def context_along(frames: list[FrameType]) -> Context:
    """Returns the context of the first frame, with the arguments that each of its callers passed."""
    context = Context(scope_of(frames[-1]), frames[-1].f_code.co_filename)
    for caller, frame in zip(frames[::-1], frames[-2::-1], strict=False):
        call = running_node(caller)
        plain = Context(scope_of(frame), frame.f_code.co_filename)
        context = context.entering(call, frame)._replace(depth=0) if isinstance(call, ast.Call) else plain
    return context


def operands_of(node: ast.AST | None) -> list[ast.expr]:
    """Returns the two expressions that a comparator's call or an `== approx` compares, the actual one first."""
    if isinstance(node, ast.Compare):
        return sorted((node.left, node.comparators[0]), key=lambda side: callee(side) == "approx")
    if not isinstance(node, ast.Call):
        return []
    named = [keyword.value for names in _OPERAND_NAMES for keyword in node.keywords if keyword.arg in names]
    return check_names.operands_of(ast.Call(node.func, [*node.args, *named], []), labelled=True)


def loads_in(node: ast.expr) -> list[ast.Call] | None:
    """Returns the loads in an expression, the innermost first, or None if any other call may have side effects."""
    calls = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
    loads = [call for call in calls if _LOADS.fullmatch(callee(call)) and call.args]
    is_pure = (_KEEPS_VALUES.fullmatch(callee(c)) or _MAKES_A_PATH.fullmatch(callee(c)) or c in loads for c in calls)
    indices = (part.slice for part in ast.walk(node) if isinstance(part, ast.Subscript))
    return loads[::-1] if all(is_pure) and not any(p in calls for index in indices for p in ast.walk(index)) else None


class StoredOperands:
    """Follows an operand back through variables, arguments, fixtures and helpers, to literals and loaded files."""

    def __init__(self, code_kinds: CodeKinds, other: ast.expr) -> None:
        """`other` is the operand that the followed one is compared with."""
        self._code_kinds, self._other = code_kinds, other
        self.loads_a_temporary_file = False

    def is_stored(self, node: ast.expr, context: Context, steps: int = _MAX_STEPS) -> bool:
        """Returns whether every value that the expression may have is stored. What can't be followed is not."""
        if isinstance(node, ast.Constant):
            return True
        if _LOADS.fullmatch(callee(node)):
            self.loads_a_temporary_file |= _TEMPORARY.search(identifiers_of(node)) is not None
            return True
        sources = list(self._sources(node, context)) if steps else []
        if not sources or not all(self.is_stored(*source, steps - isinstance(node, _NAMED)) for source in sources):
            return False
        return not (isinstance(node, ast.Name | ast.Attribute) and _is_handed_over(node, self._other))

    def _sources(self, node: ast.expr, context: Context) -> Iterator[Source]:
        """Yields the expressions whose values this one passes on."""
        match node:
            case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items):
                yield from ((item, context) for item in items)
            case ast.IfExp(_, first, second):
                yield from ((first, context), (second, context))
            case ast.BinOp(left, _, right) if not any(isinstance(part, ast.Name) for part in ast.walk(node)):
                yield from ((left, context), (right, context))
            case ast.BinOp(inner, ast.Mult() | ast.Div(), ast.Constant(unit)) if unit in _UNITS:
                yield inner, context
            case ast.Subscript(inner) | ast.UnaryOp(_, inner) | ast.Starred(inner):
                yield inner, context
            case ast.Call(keywords=keywords) if callee(node) == "dict":
                yield from ((keyword.value, context) for keyword in keywords)
            case ast.Call():
                function = function_named(node, context.scope)
                is_a_helper = function is not None and self._is_test_code(function.__code__.co_filename)
                returned = returned_by(node, context) if is_a_helper else []
                kept = call_operands(node)[:1] if _KEEPS_VALUES.fullmatch(callee(node)) else []
                kept = node.args[:1] if callee(node) in ("approx", "new_tensor") else kept
                yield from [(operand, context) for operand in kept] or returned
            case ast.Name():
                yield from self._bound_to(node, context)
            case ast.Attribute(owner, name) if module := _module_named(owner, context):
                yield from self._global(name, module)
            case ast.Attribute(ast.Name(owner), name) if owner in ("self", "cls") or isclass(context.scope(owner)):
                yield from _attribute_values(name, context)
            case ast.Attribute(inner):
                yield inner, context

    def _bound_to(self, name: ast.Name, context: Context) -> list[Source]:
        """Returns what a variable may hold: assigned here, passed in, set by pytest, or global."""
        function = enclosing_function(name)
        items = (item for item in nodes_in(function, ast.withitem) if getattr(item.optional_vars, "id", "") == name.id)
        if values := [*values_of(name), *(item.context_expr for item in items)]:
            return [(value, context) for value in values]
        if name.id in context.arguments:
            return [context.arguments[name.id]]
        if isinstance(function, ast.FunctionDef) and name.id in (a.arg for a in nodes_in(function.args, ast.arg)):
            return [(value, context) for value in parametrized(name.id, function)] or _fixture(name.id, context)
        return self._global(name.id, sys.modules.get(context.scope("__name__")), context)

    def _global(self, name: str, module: ModuleType | None, context: Context | None = None) -> list[Source]:
        """Returns what a module of test code assigns to a name, or imports under it."""
        context = context or Context(vars(module).get, getattr(module, "__file__", None) or "")
        nodes = nodes_of(context.filename) if self._is_test_code(context.filename) else []
        for statement in ast.iter_child_nodes(nodes[0]) if nodes else ():
            for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name and isinstance(statement, ast.ImportFrom):
                    origin = resolve_name(
                        "." * statement.level + (statement.module or ""), context.scope("__package__")
                    )
                    source = sys.modules.get(origin)
                    return self._global(alias.name, source) if source and source is not module else []
        return [(value, context) for value in assigned(name, _outside_functions(nodes[0]) if nodes else ())]

    def _is_test_code(self, filename: str) -> bool:
        return self._code_kinds.is_test_file(filename)


@cache
def _outside_functions(module: ast.AST) -> list[ast.AST]:
    """Returns a module's assignments that no function holds."""
    return [node for node in nodes_in(module, (ast.Assign, ast.AnnAssign)) if enclosing_function(node) is module]


def _module_named(node: ast.expr, context: Context) -> ModuleType | None:
    owner = _module_named(node.value, context) if isinstance(node, ast.Attribute) else None
    found = (
        context.scope(node.id) if isinstance(node, ast.Name) else owner and vars(owner).get(getattr(node, "attr", ""))
    )
    return found if isinstance(found, ModuleType) else None


def values_of(name: ast.Name) -> list[ast.expr]:
    """Returns what `possible_values` does, but for a loop over several columns, only the variable's own."""
    found: list[ast.expr] = []
    for value in possible_values(name):
        target = getattr(parent(value), "target", None)
        names = [getattr(part, "id", None) for part in target.elts] if isinstance(target, ast.Tuple) else []
        rows = [row.elts for row in getattr(value, "elts", ()) if isinstance(row, ast.Tuple | ast.List)]
        if isinstance(value, ast.Call) and callee(value) in ("zip", "enumerate"):
            rows = [value.args if callee(value) == "zip" else [value, *value.args[:1]]]
        columns = [row[names.index(name.id)] for row in rows if name.id in names and len(row) == len(names)]
        found += columns or [value]
    return found


def _is_handed_over(variable: ast.Name | ast.Attribute, other: ast.expr) -> bool:
    """Returns whether the variable is an input, or may have been written: passed on before, or in the other operand."""
    uses = _handed_over_in(enclosing_function(variable))
    same = (use for text in (ast.unparse(variable), _with_keys(variable)) for use in uses.get(text, ()))
    return any(position_of(use) < position_of(variable) or use in ast.walk(other) for use in same)


@lru_cache(maxsize=64)
def _handed_over_in(function: ast.AST) -> dict[str, list[ast.expr]]:
    """Returns the variables, attributes and items that a function passes to calls which may do more than read them."""
    found = defaultdict(list)
    for use in nodes_in(function, (ast.Name, ast.Attribute)):
        calls = (outer for outer, _ in ancestors(use) if isinstance(outer, ast.Call))
        call = next((call for call in calls if not _KEEPS_VALUES.fullmatch(callee(call))), None)
        is_described = getattr(parent(use), "attr", "") in ("shape", "size", "dtype", "device")
        is_read = isinstance(use.ctx, ast.Load) and not is_described
        if call and use is not call.func and is_read and not _ONLY_READS.fullmatch(callee(call)):
            found[_with_keys(use)].append(use)
    return found


def _with_keys(node: ast.expr) -> str:
    """Returns the source of a variable with the items that are taken from it, such as `case["input"]`."""
    outer = parent(node)
    return _with_keys(outer) if isinstance(outer, ast.Subscript) and outer.value is node else ast.unparse(node)


def _attribute_values(name: str, context: Context) -> list[Source]:
    """Returns what the file assigns to an attribute of this name, in a class or in a method."""
    return [
        (node.value, context)
        for node in nodes_of(context.filename)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if getattr(target, "id" if isinstance(parent(node), ast.ClassDef) else "attr", None) == name
    ]


def _fixture(name: str, context: Context) -> list[Source]:
    """Returns what the fixture of this name returns or yields, from the test's file or the nearest conftest."""
    for path in (context.filename, *(str(folder / "conftest.py") for folder in Path(context.filename).parents)):
        for node in nodes_of(path):
            if isinstance(node, ast.FunctionDef) and node.name == name and node.decorator_list:
                modules = (m for m in list(sys.modules.values()) if getattr(m, "__dict__", {}).get("__file__") == path)
                inside = Context(vars(next(modules, ast)).get, path)
                return [(end.value, inside) for end in nodes_in(node, ast.Return | ast.Yield) if end.value]
    return []
