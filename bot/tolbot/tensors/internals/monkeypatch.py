"""Replaces private functions of other libraries, or says clearly that one is gone."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from tolbot.model.errors import NothingMeasuredError

Function = Callable[..., Any]


def require(owner: object, name: str) -> Any:
    """Returns an attribute of another library, or raises an error that names the release which lacks it."""
    if not hasattr(owner, name):
        where = getattr(owner, "__module__", None) or getattr(owner, "__name__", "torch")
        library = where.partition(".")[0]
        raise NothingMeasuredError(
            f"{library} {getattr(sys.modules.get(library), '__version__', '')} has no `{name}` in {where}, which "
            f"tolbot hooks to see comparisons. Upgrade tolbot, or use a supported {library}."
        )
    return getattr(owner, name)


def replace(stack: ExitStack, owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
    """Sets the attribute `name` of `owner` to `wrap(original)` until `stack` closes."""
    original = require(owner, name)
    setattr(owner, name, never_compiled(wrap(original)))
    stack.callback(setattr, owner, name, original)


def override_kernel(stack: ExitStack, operator: str, key: str, kernel: Function, *, with_keyset: bool = False) -> None:
    """Makes `kernel` an aten operator's kernel for a dispatch key, until `stack` closes or is freed."""
    library = torch.library.Library("aten", "IMPL")
    stack.callback(require(library, "_destroy"))
    with warnings.catch_warnings(action="ignore"):
        library.impl(operator, kernel, key, with_keyset=with_keyset, allow_override=True)


def never_compiled(function: Function) -> Function:
    """Keeps `torch.compile` out of a hook that runs at a graph break, without the cost of importing it."""
    frames = torch._C._dynamo.eval_frame
    skip = require(frames, "_FrameAction").SKIP
    require(frames, "set_code_exec_strategy")(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
