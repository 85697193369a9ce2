"""Replaces private functions of other libraries, or says clearly that one is gone."""

import sys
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


def never_compiled(function: Function) -> Function:
    """Keeps `torch.compile` out of a hook that runs at a graph break, without the cost of importing it."""
    frames = torch._C._dynamo.eval_frame
    skip = require(frames, "_FrameAction").SKIP
    require(frames, "set_code_exec_strategy")(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
