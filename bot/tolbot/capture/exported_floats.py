"""Notes when floating-point values leave torch, which tells a score from a number that a replay could trace."""

from collections import deque
from contextlib import ExitStack
from functools import wraps
from typing import Any, ClassVar

import torch

from tolbot.capture.watcher import Watcher
from tolbot.tensors.internals.monkeypatch import Function, never_compiled

_METHODS = "item", "__float__", "tolist", "numpy"
_RECENT = 4096


class _Exports:
    """The last test in which floats left torch, and the latest numbers, which a shared fixture may have kept."""

    watcher: Watcher | None = None
    test: object = None
    numbers: ClassVar[deque[float]] = deque(maxlen=_RECENT)


def install(watcher: Watcher, stack: ExitStack) -> None:
    _Exports.watcher = watcher
    stack.callback(setattr, _Exports, "watcher", None)
    for name in _METHODS:
        stack.callback(delattr, torch.Tensor, name)
        setattr(torch.Tensor, name, never_compiled(_noting(watcher, getattr(torch.Tensor, name))))


def may_be_from_torch(number: object) -> bool:
    """Returns whether the number may have been computed from a tensor's values. It may wherever nothing is noted."""
    watcher = _Exports.watcher
    return not watcher or watcher.test is _Exports.test or any(number is other for other in tuple(_Exports.numbers))


def _noting(watcher: Watcher, original: Function) -> Function:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = first = original(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or (watcher.test and not watcher.active):
            return result
        while type(first) is list and first:
            first = first[0]
        if type(first) is float:
            _Exports.numbers.append(first)
        if type(first) in (float, complex) or getattr(getattr(first, "dtype", None), "kind", None) in ("f", "c"):
            _Exports.test = watcher.test
        return result

    return method
