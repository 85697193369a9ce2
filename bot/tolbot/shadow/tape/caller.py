"""Where the running operator was called from, and in what setting."""

import ast
import os
import sys
from functools import cache
from importlib.util import find_spec
from types import FrameType

import torch

from tolbot.capture.sites.syntax import running_node
from tolbot.shadow.tape.ops import Op

_SPECS = filter(None, map(find_spec, ("torch", "triton", "tolbot")))
_NOT_THE_USERS = tuple(os.path.dirname(spec.origin) + os.sep for spec in _SPECS if spec.origin)
_MODULE_CALL = torch.nn.Module._call_impl.__code__


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@cache
def is_users(filename: str) -> bool:
    return not filename.startswith(_NOT_THE_USERS)


def locate(op: Op) -> None:
    frame, modules = users_frame(), []
    if frame:
        op.code, op.line = frame.f_code, frame.f_lineno
    frame = sys._getframe(1)
    while frame:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    op.modules = (modules[-1], modules[0]) if modules else None
    op.backward = torch._C._current_autograd_node() is not None


def is_given_a_variable() -> bool:
    """Whether the running `torch.tensor(...)` takes its data from anything but a literal."""
    frame = users_frame()
    call = frame and running_node(frame)
    return isinstance(call, ast.Call) and any(isinstance(n, ast.Name) for a in call.args[:1] for n in ast.walk(a))


def under_autocast(device: str) -> bool:
    """Inside the dispatcher autocast reads as off, so this looks at the state in which it was entered."""
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    if not depth:
        return False
    with torch.overrides.enable_reentrant_dispatch():
        return torch.is_autocast_enabled(device)
