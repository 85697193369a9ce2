"""Runs a kernel's source on the tracing builder, and restores Triton so that the process can still compile.

Triton's front end does the typing and broadcasting. Its interpreter's own patches differ by release, and are not used.
"""

import builtins
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.language.extra import cuda
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from tolbot.shadow.tape.trace import NoFloat64Error
from tolbot.shadow.tape.triton.builder import SEMANTIC, Function, unwrap
from tolbot.shadow.tape.triton.libdevice import call_libdevice, is_libdevice
from tolbot.shadow.tape.triton.memory import ATOMICS, TracingBuilder
from tolbot.shadow.tape.triton.scans import DivergenceError, Scans
from tolbot.shadow.tape.triton.source import rewritten

_KERNELS = (JITFunction, InterpretedFunction)
_HINTS = ("multiple_of", "max_contiguous", "max_constancy", "condition")
_WITHOUT_EFFECT = ("static_assert", "static_print", "device_assert", "device_print", "assume")


@contextmanager
def tracing(builder: TracingBuilder, *, interpreted: bool) -> Iterator[Callable[..., Any]]:
    """Patches Triton to trace into `builder`, and yields a function that calls a kernel's Python function.

    If the real launch was `interpreted`, loop counters, `min` and `max` stay Python's, as they were then.
    """
    scans = Scans(builder, interpreted=interpreted)
    replacements = _replacements(builder, scans, interpreted=interpreted)
    bodies: dict[Function, Function] = {tl.flip.fn: scans.flip, tl.sort.fn: scans.sort, tl.topk.fn: scans.topk}

    def callee(function: Any) -> Any:
        if replacement := replacements.get(id(function := unwrap(function))):
            return replacement
        if str(getattr(function, "__module__", "")).startswith("triton.experimental.gluon"):
            raise NoFloat64Error("it is written in Gluon")
        if is_libdevice(function):
            return partial(call_libdevice, builder, function.__name__)
        if getattr(function, "__triton_aggregate__", False):
            return partial(_with_constexprs, function)
        return _with_semantic(function)

    helpers = {
        "_callee": callee,
        "_attribute": _attribute,
        "_assigned": _assigned,
        "_unpacked": (lambda values: values) if interpreted else _unpacked,
        "_joined": _joined,
        "_negated": _negated,
    }

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function not in bodies:
            names = function.__globals__ | inspect.getclosurevars(function).nonlocals
            names = {name: unwrap(value) for name, value in names.items()} | helpers
            body = types.FunctionType(rewritten(function), names, function.__name__, function.__defaults__)
            body.__kwdefaults__, bodies[function] = function.__kwdefaults__, body
        return bodies[function](*map(unwrap, args), **{name: unwrap(value) for name, value in kwargs.items()})

    def call_kernel(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(kernel.fn, *args, **kwargs)

    with ExitStack() as stack:
        for owner, name, value in [
            # On the class, since the interpreter leaves functions behind that are bound to other instances.
            (TritonSemantic, "builder", property(lambda _: builder, lambda *_: None)),
            *((TritonSemantic, f"atomic_{name}", partial(_atomic, builder, name)) for name in ATOMICS),
            (TritonSemantic, "_str_to_dot_input_precision", staticmethod(str.lower)),
            (TensorHandle, "__post_init__", lambda _: None),  # It refuses float64 data for a narrower type.
            (tl.dtype, "to_ir", lambda dtype, _: dtype),
            *((kind, "__call__", call_kernel) for kind in _KERNELS),
            *(
                (tl.tensor, name, _as_method(partial(method, _semantic=SEMANTIC)))
                for name, method in _builtin_methods()
            ),
            (tl.core, "reduce", scans.reduce),  # `tl.argmax` calls it from Python.
            (tl.tensor, "reduce", _as_method(scans.reduce)),
            (tl.tensor, "associative_scan", _as_method(scans.scan)),
            (tl.tensor, "T", property(lambda block: SEMANTIC.permute(block, (1, 0)))),
            (tl.tensor, "__bool__", lambda block: _truth(builder, block)),
            (tl.tensor, "__index__", lambda block: _index(builder, block)),
        ]:
            stack.enter_context(patch.object(owner, name, value, create=True))
        yield call


def _replacements(builder: TracingBuilder, scans: Scans, *, interpreted: bool) -> dict[int, Function]:
    """Returns what to call in place of some of Triton's and Python's functions, keyed by their `id`."""
    by_name: dict[str, Function] = {
        **dict.fromkeys(_HINTS, lambda input, *_, **__: input),
        **dict.fromkeys((*_WITHOUT_EFFECT, "gdc_wait", "gdc_launch_dependents"), _nothing),
        "reduce": scans.reduce,
        "associative_scan": scans.scan,
        "map_elementwise": scans.map_elementwise,
        "static_range": _static_range,
        "range": _static_range if interpreted else _range,
        "dot": partial(_dot, builder),
        "dot_scaled": partial(_with_constexprs, tl.dot_scaled),
    }
    of_python: dict[Function, Function] = {print: _nothing}
    if not interpreted:
        of_python |= {range: _range, min: partial(_extreme, "min"), max: partial(_extreme, "max")}
    return {id(function): replacement for function, replacement in of_python.items()} | {
        id(getattr(module, name)): replacement
        for module in (tl, tl.core, cuda)
        for name, replacement in by_name.items()
        if hasattr(module, name)
    }


def _builtin_methods() -> list[tuple[str, Function]]:
    """Returns a block's operators and methods that need `_semantic`. Before 3.9, those of `tl.math` are unmarked."""
    return [
        (name, value)
        for name, value in vars(tl.tensor).items()
        if tl.core.is_builtin(value) or (inspect.isfunction(value) and name in vars(tl.math))
    ]


def _attribute(owner: Any, name: str) -> Any:
    """Reads an attribute. Constants are plain Python values here, where the compiler has `constexpr`s."""
    if not hasattr(owner := unwrap(owner), name):
        if name == "value":
            return owner
        owner = _assigned(owner)
    value = unwrap(getattr(owner, name))
    is_method = isinstance(value, _KERNELS) and isinstance(owner, tl.core.base_value) and name not in vars(owner)
    return partial(value, owner) if is_method else value


def _assigned(value: Any) -> Any:
    """Returns what a variable holds once it is assigned this value: a number becomes a Triton scalar."""
    return SEMANTIC.to_tensor(value) if isinstance(value := unwrap(value), int | float) else value


def _unpacked(values: Any) -> list[Any]:
    return [_assigned(value) for value in values]


def _joined(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Evaluates `and` (or else `or`) elementwise on blocks, and with short-circuiting on Python values."""
    joined = value = None
    for operand in operands:
        if isinstance(value := unwrap(operand()), tl.tensor):
            joined = value if joined is None else (joined.logical_and if is_and else joined.logical_or)(value)
        elif bool(value) != is_and:
            return value
    return value if joined is None else joined


def _negated(value: Any) -> Any:
    return value.__not__() if isinstance(value := unwrap(value), tl.tensor) else not value


def _as_method(function: Function) -> Function:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _with_semantic(function: Any) -> Any:
    """Binds `_semantic` if this is one of Triton's builtins."""
    return partial(function, _semantic=SEMANTIC) if tl.core.is_builtin(function) else function


def _with_constexprs(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Calls a builtin that insists on `constexpr`s for its constant arguments."""

    def wrap(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tl.tuple([wrap(item) for item in value])
        return value if isinstance(value, tl.core.base_value) else tl.constexpr(value)

    return _with_semantic(function)(*map(wrap, args), **{name: wrap(value) for name, value in kwargs.items()})


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _truth(builder: TracingBuilder, block: Any) -> bool:
    """Implements `bool(block)`. It is True for Triton's own code, which only asks if an optional argument is there."""
    if sys._getframe(2).f_globals["__name__"] in (tl.core.__name__, TritonSemantic.__module__):
        return True
    builder.steer(block.handle)
    taken = block.handle.data.astype(bool)
    if taken.any() != taken.all():
        raise DivergenceError(taken)
    return bool(taken.all())


def _index(builder: TracingBuilder, block: Any) -> int:
    builder.steer(block.handle)
    return int(block.handle.data.item())


def _atomic(builder: TracingBuilder, name: str, pointers: Any, value: Any, mask: Any, *_: Any) -> Any:
    pointers, value, mask = SEMANTIC.atom_red_typechecking_impl(pointers, value, mask, name)
    return tl.tensor(builder.atomic(name, pointers.handle, value.handle, mask.handle), value.type)


def _dot(
    builder: TracingBuilder,
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: Any = None,
    allow_tf32: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Implements `tl.dot` with the default precision that the real launch had."""
    precision = unwrap(input_precision) or builder.target.default_precision(unwrap(allow_tf32))
    return _with_semantic(tl.dot)(input, other, acc, precision, None, *args, **kwargs)


def _extreme(name: str, *values: Any) -> Any:
    """Implements Python's `min` or `max`, which the compiler applies to each element."""
    on_blocks = any(isinstance(unwrap(value), tl.tensor) for value in values)
    return reduce(_with_semantic(getattr(tl, f"{name}imum")), values) if on_blocks else getattr(builtins, name)(*values)


def _static_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> range:
    start, end, step = map(unwrap, (arg1, arg2, step))
    start, end = (0, start) if end is None else (start, end)
    return range(start, end, 1 if step is None else step)


def _range(*args: Any, **kwargs: Any) -> Iterator[Any]:
    """Implements `range` with Triton scalars as counters, as a compiled loop has."""
    bounds = [_assigned(bound) for bound in (*args[:3], kwargs.get("step")) if unwrap(bound) is not None]
    dtype = reduce(SEMANTIC.integer_promote_impl, [bound.dtype for bound in bounds], tl.int32)
    return (SEMANTIC.scalar_constant(i, dtype) for i in _static_range(*args, **kwargs))
