"""Routes the inequalities of test code through a listener, which is how `<` comes to be seen."""

import ast
import linecache
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any

from _pytest.assertion import rewrite

from tolbot.capture.sites.inequalities import is_worth_watching
from tolbot.capture.sites.syntax import Position, ancestors, compare_at, ordered_sides, position_of
from tolbot.tensors.internals.patching import Function, never_compiled, replace, require

_LISTENER, _PYTEST = "_tolbot_compare", "@pytest_ar"
# Reading a module takes time. One with no function that uses such a name holds no bound.
_MEASURES = re.compile(
    r"abs|norm|err|diff|delta|dist|square|pow|mse|mae|residual|ulp|nr\b|cos|sim|close|log10|tol", re.I
)


def install(stack: ExitStack, listener: Function) -> None:
    """`listener` gets the operator's name, both operands and their position, and gives the result."""

    def wrap(original: Function) -> Function:
        def rewrite_asserts(
            tree: ast.Module, source: bytes, module_path: str | None = None, config: Any = None
        ) -> None:
            wanted = _wanted(tree, module_path) if module_path else set()
            original(tree, source, module_path, config)
            if any(
                alias.asname == _PYTEST for node in tree.body if isinstance(node, ast.Import) for alias in node.names
            ):
                _route(tree, wanted)

        return rewrite_asserts

    setattr(rewrite, _LISTENER, never_compiled(listener))
    stack.callback(delattr, rewrite, _LISTENER)
    replace(stack, rewrite, "rewrite_asserts", wrap)
    # Modules that were rewritten without the listener must not be taken from pytest's cache.
    stack.callback(setattr, rewrite, "PYC_TAIL", require(rewrite, "PYC_TAIL"))
    vars(rewrite)["PYC_TAIL"] = f".tolbot2{rewrite.PYC_TAIL}"


def recompile(stack: ExitStack, functions: list[FunctionType], variables: dict[str, Any]) -> None:
    """For a module that pytest doesn't rewrite, or did before the hooks were in. Its messages stay as they are."""
    file, loader = variables["__file__"], variables.get("__loader__")
    # Another loader may have changed the code in its own way.
    if type(loader) not in (SourceFileLoader, rewrite.AssertionRewritingHook):
        return
    names = (" ".join(c.co_names + c.co_varnames) for function in functions for c in _nested(function.__code__))
    if not any(map(_MEASURES.search, names)):
        return
    source = "".join(linecache.getlines(file))
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source, file)
        if not (wanted := _wanted(tree, file)):
            return
        if config := getattr(loader, "config", None):
            rewrite.rewrite_asserts(tree, source.encode(), file, config)
        else:
            _route(tree, wanted)
        compiled = {_identity(code): code for code in _nested(compile(tree, file, "exec", dont_inherit=True))}
    variables.setdefault(_PYTEST, rewrite)
    for function in functions:
        code = compiled.get(_identity(function.__code__))
        if code and any(_LISTENER in inner.co_names for inner in _nested(code)):
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code


def _identity(code: CodeType) -> object:
    """Lambdas that share a line have the same first line."""
    return code.co_qualname, code.co_firstlineno, code.co_freevars, code.co_name == "<lambda>" and code


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _wanted(tree: ast.Module, file: str) -> set[Position]:
    """Every asserted inequality, and others that may be a bound. A compiler that reads bytecode keeps its own."""
    found = [position_of(node) for node in ast.walk(tree) if isinstance(node, ast.Compare) and ordered_sides(node)]
    wanted = set()
    for node in filter(None, (compare_at(file, position) for position in found)):
        around = [outer for outer, _ in ancestors(node)]
        compiled = any("jit" in ast.unparse(decorator) for decorator in getattr(around[-1], "decorator_list", ()))
        if not compiled and (any(isinstance(outer, ast.Assert) for outer in around) or is_worth_watching(node)):
            wanted.add(position_of(node))
    return wanted


def _route(tree: ast.Module, wanted: set[Position]) -> None:
    if wanted:
        _Router(wanted).visit(tree)


class _Router(ast.NodeTransformer):
    def __init__(self, wanted: set[Position]) -> None:
        self._wanted = wanted

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if position_of(node) not in self._wanted:
            return node
        module, operator = ast.Name(_PYTEST, ast.Load()), ast.Constant(type(node.ops[0]).__name__)
        position = ast.Tuple([ast.Constant(number) for number in position_of(node)], ast.Load())
        call = ast.Call(
            ast.Attribute(module, _LISTENER, ast.Load()), [operator, node.left, *node.comparators, position], []
        )
        # The function may be pickled to a process that has no listener.
        present = ast.Call(ast.Name("hasattr", ast.Load()), [module, ast.Constant(_LISTENER)], [])
        return ast.fix_missing_locations(ast.copy_location(ast.IfExp(present, call, node), node))
