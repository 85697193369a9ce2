"""Where the running operator was called from, and in what setting."""

import ast
import os
import sys
from types import FrameType

import torch

import tolbot
from tolbot.capture.sites.syntax import running_node

_NOT_THE_USERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, tolbot))


def users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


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
