"""Patches `triton.language` to run on the tracing builder, and restores it so that the process can still compile."""

import ast
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tolbot.shadow.tape.trace import NoFloat64Error
from tolbot.shadow.tape.triton.memory import ATOMICS, TracingBuilder
from tolbot.shadow.tape.triton.scans import Scans

SEMANTIC = interpreter.interpreter_semantic
_AS_IN_TORCH = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow erf erfc erfcx erfinv sin cos tan asin acos atan atan2 sinh "
    "cosh tanh asinh acosh atanh hypot floor ceil trunc lgamma fmod copysign"
)
_LIBDEVICE = {name: name for name in _AS_IN_TORCH.split()} | {
    **dict.fromkeys(("rint", "nearbyint"), "round"),
    **dict.fromkeys(("div_rn", "fast_dividef"), "divide"),
    "abs": "absolute",
    "sqrt_rn": "sqrt",
    "fast_expf": "exp",
    "fast_logf": "log",
    "fast_log2f": "log2",
}
# Before 3.9 the interpreter's patching misses these.
_MATH_METHODS = [
    name for name, value in vars(tl.math).items() if hasattr(tl.tensor, name) and inspect.isfunction(value)
]


@contextmanager
def tracing(builder: TracingBuilder, *, interpreted: bool) -> Iterator[Callable[..., Any]]:
    """Patches Triton to trace into `builder`, and yields a function that calls a kernel's Python function.

    If the real launch was `interpreted`, loop counters stay Python ints, as they were then.
    """
    scans, externs = Scans(builder, interpreted=interpreted), list(_externs(builder))
    overrides = {tl.flip.fn: scans.flip, tl.sort.fn: scans.sort}
    replacements = {id(getattr(module, name)): replacement for module, name, replacement in externs}
    range_override = {} if interpreted else {"range": _range}

    @cache
    def body(function: Any) -> Any:
        names = (
            vars(interpreter)
            | {"_joined": _joined, "_negated": _negated}
            | range_override
            | function.__globals__
            | inspect.getclosurevars(function).nonlocals
        )
        names = {name: replacements.get(id(value)) or _with_semantic(value) for name, value in names.items()}
        rewritten = _rewritten(function)
        fresh = types.FunctionType(rewritten.__code__, names, function.__name__, rewritten.__defaults__)
        fresh.__kwdefaults__ = rewritten.__kwdefaults__
        return fresh

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (overrides.get(function) or body(function))(*args, **kwargs)

    def call_kernel(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(kernel.fn, *args, **kwargs)

    fits = interpreter._validate_np_data_size
    methods = [(name, value) for name, value in vars(tl.tensor).items() if isinstance(value, JITFunction)]
    with ExitStack() as stack:
        stack.callback(interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        for owner, name, value in [
            (SEMANTIC, "builder", builder),
            (interpreter, "interpreter_builder", builder),
            (
                interpreter,
                "_validate_np_data_size",
                lambda data, declared: data.dtype.kind == "f" or fits(data, declared),
            ),
            *((kind, "__call__", call_kernel) for kind in (JITFunction, interpreter.InterpretedFunction)),
            *((tl.tensor, name, _as_method(kernel)) for name, kernel in methods),
            *((tl.tensor, name, _as_method(getattr(tl.math, name))) for name in _MATH_METHODS),
            (tl.tensor, "T", property(lambda block: SEMANTIC.permute(block, (1, 0)))),
            (tl.tensor, "__bool__", lambda block: _truth(builder, block)),
            (tl.tensor, "__index__", lambda block: int(_scalar(builder, block))),
            *((module, "reduce", scans.reduce) for module in (tl, tl.core)),
            *((module, "associative_scan", scans.scan) for module in (tl, tl.core)),
            *((type(SEMANTIC), f"atomic_{name}", partial(_atomic, builder, name)) for name in ATOMICS),
            *((tl, "range", replacement) for replacement in range_override.values()),
            (tl, "static_print", lambda *_, **__: None),
            (builder, "create_print", lambda *_: None),
            *externs,
        ]:
            stack.enter_context(patch.object(owner, name, value))
        yield call


@cache
def _rewritten(function: Any) -> Any:
    """Returns a kernel function as Triton's interpreter rewrites it.

    The rewriter drops closures and writes into the globals, so it is given a copy.
    """
    names = function.__globals__ | inspect.getclosurevars(function).nonlocals
    copy = types.FunctionType(function.__code__, names, closure=function.__closure__)
    rewriter = interpreter.FunctionRewriter(copy)
    rewriter.ast_transformer = _Elementwise()
    return rewriter.rewrite_ast()


class _Elementwise(interpreter.ASTTransformer):  # type: ignore[misc]
    """An AST rewriter that makes `and`, `or` and `not` work on each element of a block, as they do when compiled."""

    def visit_Assign(self, node: ast.Assign) -> Any:
        node.value = self.visit(node.value)  # Triton does so itself only from 3.9.
        return super().visit_Assign(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _call_node(_joined, node, ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        node.operand = self.visit(node.operand)
        return _call_node(_negated, node, node.operand) if isinstance(node.op, ast.Not) else node


def _call_node(function: Callable[..., Any], place: ast.AST, *args: ast.expr) -> ast.AST:
    return ast.copy_location(ast.Call(ast.Name(function.__name__, ast.Load()), list(args), []), place)


def _joined(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Evaluates `and` (or else `or`) elementwise on blocks, and with short-circuiting on Python values."""
    joined = value = None
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            joined = value if joined is None else (joined.logical_and if is_and else joined.logical_or)(value)
        elif bool(value) != is_and:
            return value
    return value if joined is None else joined


def _negated(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _as_method(kernel: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: kernel(*args, **kwargs)


def _with_semantic(value: Any) -> Any:
    """Binds `_semantic` for a Triton builtin that was imported by name, which Triton's own patching misses."""
    return partial(value, _semantic=SEMANTIC) if inspect.isfunction(value) and tl.core.is_builtin(value) else value


def _truth(builder: TracingBuilder, block: Any) -> bool:
    """Implements `bool(block)`. It is True for Triton's own code, which only asks if an optional argument is there."""
    asked_by = sys._getframe(2).f_globals["__name__"]
    return asked_by in (tl.core.__name__, type(SEMANTIC).__module__) or bool(_scalar(builder, block))


def _scalar(builder: TracingBuilder, block: Any) -> Any:
    """Returns a one-element block as a Python number, and marks it as steering control flow."""
    builder.steer(block.handle)
    if block.handle.data.size != 1:
        raise NoFloat64Error("it branches on a block, or inside a reduction")
    return block.handle.data.item()


def _atomic(builder: TracingBuilder, name: str, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
    pointers, value, mask = SEMANTIC.atom_red_typechecking_impl(pointers, value, mask, name)
    return tl.tensor(builder.atomic(name, pointers.handle, value.handle, mask.handle), value.type)


def _externs(builder: TracingBuilder) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Yields `(module, name, replacement)` for each libdevice function. An unsupported one raises when called."""

    def extern(name: str, *args: Any) -> Any:
        if name not in _LIBDEVICE:
            raise NoFloat64Error(f"it calls libdevice's `{name}`")
        first, *rest = map(SEMANTIC.to_tensor, args)
        operands = SEMANTIC.binary_op_type_checking_impl(first, *rest) if rest else (first,)
        return tl.tensor(builder.elementwise(_LIBDEVICE[name], *(x.handle for x in operands)), operands[0].type)

    for module in (libdevice, cuda_libdevice):
        for name, value in vars(module).items():
            if inspect.isfunction(value) and value.__module__ == module.__name__:
                yield module, name, partial(extern, name)


def _range(*bounds: Any, step: Any = None, **_: Any) -> Iterator[Any]:
    """Implements `range` with Triton scalars as counters, as a compiled loop has."""
    dtype = tl.int64 if any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds) else tl.int32
    return (SEMANTIC.scalar_constant(i, dtype) for i in range(*bounds, *([] if step is None else [step])))
