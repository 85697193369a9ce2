"""Tells whether a plain number may come from torch, so that a replay could trace it.

Only a hook on `Tensor.item` and its like could be sure, and any such hook changes what Dynamo can compile.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from tolbot.capture.sites.differences import scope_of

_READS_A_TENSOR = frozenset({"torch", "item", "numpy", "tolist"})
_WITHOUT_TORCH = frozenset({*sys.stdlib_module_names, "_pytest", "numpy", "tolbot"})
# How many calls deep, and through how many functions, to look for a use of torch.
_DEPTH, _MOST_FUNCTIONS = 3, 200
# A share of correct answers has fewer significant bits than the first, or more than float32's.
_FEW_BITS, _FLOAT32_BITS = 16, 24


def was_a_float32(number: float) -> bool:
    fraction = math.frexp(number)[0]
    return (fraction * 2**_FLOAT32_BITS).is_integer() and not (fraction * 2**_FEW_BITS).is_integer()


def uses_torch(frames: Sequence[FrameType]) -> bool:
    """Returns whether these running functions hold a tensor or a model, or they or what they name use torch."""
    level: list[Any] = []
    conftests = [vars(module) for name, module in list(sys.modules.items()) if name.endswith("conftest")]
    for frame in frames:
        level += (*map(scope_of(frame), frame.f_code.co_varnames), *_named_in(frame.f_code, frame.f_globals, conftests))
    seen: set[CodeType] = set()
    for _ in range(_DEPTH + 1):
        if any(map(_is_of_torch, level)):
            return True
        functions = {f.__code__: f for value in level for f in _functions_of(value) if f.__code__ not in seen}
        seen.update(functions)
        chosen = list(functions.values())[:_MOST_FUNCTIONS]
        level = [
            value for function in chosen for value in _named_in(function.__code__, function.__globals__, conftests)
        ]
    return False


def _named_in(code: CodeType, variables: dict[str, Any], conftests: Sequence[dict[str, Any]]) -> Iterator[Any]:
    """Yields the globals that the code names, their attributes that it names, and the fixtures that it may take."""
    if any(name in _READS_A_TENSOR and name not in variables for name in code.co_names):
        yield torch
    yield from (holder.get(name) for name in code.co_varnames[: code.co_argcount] for holder in (variables, *conftests))
    for name in code.co_names:
        yield (value := variables.get(name))
        if issubclass(type(value), ModuleType):
            yield from map(vars(value).get, code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _named_in(inner, variables, conftests)


def _is_of_torch(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple) and value:
        return issubclass(type(value[0]), torch.Tensor)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__")).partition(".")[0] == "torch"
    return issubclass(value if issubclass(kind, type) else kind, torch.Tensor | torch.nn.Module)


def _functions_of(value: Any) -> Iterator[FunctionType]:
    """Yields a function, what a decorator or a fixture wraps, or a class's own methods. It runs no code of theirs."""
    kind = type(value)
    held = [value, *vars(value if issubclass(kind, type) else kind).values()]
    if kind is FunctionType or kind.__module__.startswith("_pytest"):
        held.append(getattr(value, "__wrapped__", None))
    functions = (each for each in held if type(each) is FunctionType)
    return (f for f in functions if str(f.__globals__.get("__name__")).partition(".")[0] not in _WITHOUT_TORCH)
