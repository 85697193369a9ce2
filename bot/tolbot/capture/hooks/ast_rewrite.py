"""Rewrites the inequalities in test code to call a listener, which is how tolbot sees `<`, and likewise `==`.

In a replay, the operands of the subtractions that a bound may measure pass through a second listener.
"""

import ast
import linecache
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from _pytest.assertion import rewrite

from tolbot.capture.sites.differences import subtractions_in
from tolbot.capture.sites.equalities import asserted_equalities
from tolbot.capture.sites.inequalities import STATIC_CONTEXT, is_worth_watching
from tolbot.capture.sites.syntax import (
    OPERATOR_OF,
    Position,
    ancestors,
    callee,
    enclosing_function,
    inequality_at,
    is_a_range,
    is_an_assertion,
    nodes_of,
    ordered_sides,
    position_of,
    walk,
)
from tolbot.tensors.internals.monkeypatch import Function, never_compiled, replace, require

_LISTENER, _CALL, _PYTEST = "_tolbot_compare", "_tolbot_call", "@pytest_ar"
# This listener exists only in a replay, so a normal run's arithmetic is not rewritten.
_OPERAND = "_tolbot_operand"
_EQUALITY, _EQUALITY_CALL = "_tolbot_equal", "_tolbot_equal_call"
_LISTENERS = _LISTENER, _CALL, _OPERAND, _EQUALITY, _EQUALITY_CALL
_COMPILERS = re.compile(r"(?!(pytest\.)?mark\.)(.*\.)?(n?jit(\..*)?|script|script_method|(gu)?vectorize)")
# Parsing takes time, so a module is taken to hold no bound unless one of its functions uses such a name.
_MEASURES = re.compile(
    r"abs|norm|err|diff|delta|dist|square|pow|mse|mae|residual|ulp|nr\b|cos|sim|close|log10|tol|max|mean|sum"
    r"|acc|score|thresh|baseline|token|ids\b|ind(ex|ices)|codes|equal|same|match|out|ref|expect",
    re.I,
)


class _Wanted(NamedTuple):
    """The positions of the expressions to rewrite in one file."""

    inequalities: set[Position]
    subtractions: set[Position]
    equalities: set[Position]

    def __bool__(self) -> bool:
        return any(self)


def install(stack: ExitStack, listener: Function, call_listener: Function, *, replaying: bool) -> None:
    """Extends pytest's assertion rewriting to route inequalities through the listeners.

    `listener` gets the operator's name, both operands, their position and which link of a chain they are, and returns
    the result. `call_listener` gets a function such as `torch.le`, the operator's name and the position, and returns a
    function to call instead.
    """

    def wrap(original: Function) -> Function:
        def rewrite_asserts(
            tree: ast.Module, source: bytes, module_path: str | None = None, config: Any = None
        ) -> None:
            wanted = _wanted(walk(tree), module_path) if module_path else _Wanted(set(), set(), set())
            original(tree, source, module_path, config)
            if any(
                alias.asname == _PYTEST for node in tree.body if isinstance(node, ast.Import) for alias in node.names
            ):
                _route(tree, wanted, module_path or "")

        return rewrite_asserts

    listeners = {_LISTENER: listener, _CALL: call_listener} | ({_OPERAND: lambda value, *_: value} if replaying else {})
    for name, function in listeners.items():
        setattr(rewrite, name, never_compiled(function))
        stack.callback(delattr, rewrite, name)
    replace(stack, rewrite, "rewrite_asserts", wrap)
    # Modules that were rewritten without the listener must not be taken from pytest's cache.
    stack.callback(setattr, rewrite, "PYC_TAIL", require(rewrite, "PYC_TAIL"))
    vars(rewrite)["PYC_TAIL"] = f".tolbot7{'r' * replaying}{rewrite.PYC_TAIL}"


def listen_to_operands(stack: ExitStack, listener: Function) -> None:
    """Installs a listener for the operands of subtractions, in a replay.

    It gets an operand, its file and position, and whether it is the right-hand one.
    """
    if hasattr(rewrite, _OPERAND):
        replace(stack, rewrite, _OPERAND, lambda _: listener)


def listen_to_equalities(stack: ExitStack, listener: Function, call_listener: Function) -> None:
    """Installs the listeners for an asserted `==`.

    `listener` gets both operands, and returns the result. `call_listener` gets a function such as `torch.eq`, and
    returns one to call instead.
    """
    for name, function in {_EQUALITY: listener, _EQUALITY_CALL: call_listener}.items():
        setattr(rewrite, name, never_compiled(function))
        stack.callback(delattr, rewrite, name)


def recompile(stack: ExitStack, functions: list[FunctionType], variables: dict[str, Any]) -> None:
    """Adds the listeners to a module that pytest doesn't rewrite, or rewrote before the hooks were installed.

    The module's assertion messages stay as they are.
    """
    file, loader = variables["__file__"], variables.get("__loader__")
    # Another loader may have changed the code in its own way.
    if type(loader) not in (SourceFileLoader, rewrite.AssertionRewritingHook):
        return
    names = (" ".join(c.co_names + c.co_varnames) for function in functions for c in _nested(function.__code__))
    if not any(map(_MEASURES.search, names)):
        return
    if not (wanted := _wanted(nodes_of(file), file)):
        return
    source = "".join(linecache.getlines(file))
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source, file)
        if config := getattr(loader, "config", None):
            rewrite.rewrite_asserts(tree, source.encode(), file, config)
        else:
            _route(tree, wanted, file)
        compiled = {_identity(code): code for code in _nested(compile(tree, file, "exec", dont_inherit=True))}
    variables.setdefault(_PYTEST, rewrite)
    for function in functions:
        code = compiled.get(_identity(function.__code__))
        if code and any(name in inner.co_consts for inner in _nested(code) for name in _LISTENERS):
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code


def _identity(code: CodeType) -> object:
    """Returns a key that matches a function with its recompiled code.

    Lambdas that share a line have the same name and first line, so their key includes the code itself.
    """
    return code.co_qualname, code.co_firstlineno, code.co_freevars, code.co_name == "<lambda>" and code


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _wanted(nodes: list[ast.AST], file: str) -> _Wanted:
    """Finds what to rewrite: each asserted inequality, others that may be a bound, and in a replay subtractions."""
    expressions = (node for node in nodes if isinstance(node, (ast.Compare, ast.Call)))
    found = [
        position_of(node)
        for node in expressions
        if (ordered_sides(node) and not is_an_assertion(node)) or is_a_range(node)
    ]
    inequalities = [
        node
        for node in filter(None, (inequality_at(file, position) for position in found))
        if not _is_compiled(node)
        and (any(isinstance(outer, ast.Assert) for outer, _ in ancestors(node)) or is_worth_watching(node))
    ]
    subtractions = _measured_subtractions(file) if hasattr(rewrite, _OPERAND) else set()
    compiled = [node for node in nodes if isinstance(node, ast.FunctionDef) and _has_a_compiler(node)]
    equalities = {position_of(node) for node in asserted_equalities(nodes)}
    equalities -= {position_of(node) for function in compiled for node in asserted_equalities(walk(function))}
    return _Wanted(set(map(position_of, inequalities)), subtractions, equalities)


def _measured_subtractions(file: str) -> set[Position]:
    """Finds the subtractions that some expression measures, and the steps that then subtract from or divide them."""
    metrics = (node for node in nodes_of(file) if isinstance(node, ast.Call | ast.BinOp))
    found = (
        subtraction for metric in metrics for subtraction in subtractions_in(metric, STATIC_CONTEXT) if subtraction
    )
    steps = {
        step
        for subtraction in found
        for step in (subtraction.node, *subtraction.adjustments)
        if isinstance(step, ast.BinOp)
    }
    return {position_of(step) for step in steps if not _is_compiled(step)}


def _is_compiled(node: ast.AST) -> bool:
    """Returns whether the node is in a JIT-compiled function. A compiler that reads bytecode must get the original."""
    return _has_a_compiler(enclosing_function(node))


def _has_a_compiler(function: ast.AST) -> bool:
    decorators = getattr(function, "decorator_list", ())
    return any(_COMPILERS.fullmatch(ast.unparse(getattr(decorator, "func", decorator))) for decorator in decorators)


def _route(tree: ast.Module, wanted: _Wanted, file: str) -> None:
    if wanted:
        _Router(wanted, file).visit(tree)


def _constants(position: Position) -> ast.Tuple:
    return ast.Tuple([ast.Constant(number) for number in position], ast.Load())


def _listener_call(
    name: str, node: ast.expr, *arguments: ast.expr, otherwise: str = "lambda value, *_: value"
) -> ast.expr:
    """Returns code that calls a listener, or `otherwise` in a process that has none.

    The code has no branch, since Dynamo recognizes an `assert` by the single jump in its bytecode.
    """
    module, passing = ast.Name(_PYTEST, ast.Load()), ast.parse(otherwise, mode="eval").body
    listener = ast.Call(ast.Name("getattr", ast.Load()), [module, ast.Constant(name), passing], [])
    for part in ast.walk(listener):
        ast.copy_location(part, node)
    return ast.fix_missing_locations(ast.copy_location(ast.Call(listener, list(arguments), []), node))


class _Router(ast.NodeTransformer):
    """Replaces the wanted expressions with calls to the listeners."""

    def __init__(self, wanted: _Wanted, file: str) -> None:
        self._wanted, self._file = wanted, file
        self._links: Counter[Position] = Counter()
        self._lines = {position[0] for positions in wanted for position in positions}

    def visit(self, node: ast.AST) -> Any:
        """Skips functions that hold no wanted line, which is most of a module."""
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if self._lines.isdisjoint(range(first, (node.end_lineno or 0) + 1)):
                return node
        return super().visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if position_of(node) in self._wanted.subtractions:
            place = ast.Constant(self._file), _constants(position_of(node))
            node.left = _listener_call(_OPERAND, node, node.left, *place, ast.Constant(False))
            node.right = _listener_call(_OPERAND, node, node.right, *place, ast.Constant(True))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """Routes a call such as `torch.le`. pytest has put the function in a variable, so this reads the source."""
        self.generic_visit(node)
        position = position_of(node)
        if position in self._wanted.equalities:
            node.func = _listener_call(_EQUALITY_CALL, node, node.func)
        source = inequality_at(self._file, position) if position in self._wanted.inequalities else None
        if isinstance(source, ast.Call):
            name = ast.Constant(OPERATOR_OF[callee(source)])
            node.func = _listener_call(_CALL, node, node.func, name, _constants(position))
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if position_of(node) in self._wanted.equalities:
            return _listener_call(_EQUALITY, node, node.left, *node.comparators, otherwise="lambda a, b: a == b")
        if position_of(node) not in self._wanted.inequalities or len(node.ops) > 1:
            return node
        # pytest splits a chain into its links, and gives each the position of the whole.
        link = ast.Constant(self._links[position_of(node)])
        self._links[position_of(node)] += 1
        plain = ast.unparse(ast.Compare(ast.Name("left"), node.ops, [ast.Name("right")]))
        operator, position = ast.Constant(type(node.ops[0]).__name__), _constants(position_of(node))
        operands = operator, node.left, *node.comparators, position, link
        return _listener_call(_LISTENER, node, *operands, otherwise=f"lambda _, left, right, *__: {plain}")
