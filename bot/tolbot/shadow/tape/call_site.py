"""Finds where the running operator was called from, and in what context: module, backward pass or autocast."""

import ast
import contextlib
import os
import sys
import threading
from functools import cache
from importlib.util import find_spec
from types import CodeType, FrameType

import torch

from tolbot.capture.sites.code_kinds import INSTALLED
from tolbot.capture.sites.syntax import running_node
from tolbot.shadow.tape.ops import Op

_SPECS = filter(None, map(find_spec, ("torch", "torch_npu", "triton", "tolbot")))
_LIBRARY_FOLDERS = tuple(os.path.dirname(spec.origin) + os.sep for spec in _SPECS if spec.origin)
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


def user_frame() -> FrameType | None:
    """Returns the innermost stack frame that runs the user's code, if there is one."""
    frame = _nearest_user_frame(sys._getframe(1))
    if frame is None and torch._C._current_autograd_node() is not None:
        # On an accelerator the backward pass runs in its own thread, while the test's thread waits for it.
        return _nearest_user_frame(sys._current_frames().get(threading.main_thread().ident or 0))
    return frame


def _nearest_user_frame(frame: FrameType | None) -> FrameType | None:
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _function_of(frame: FrameType) -> CodeType:
    """Returns the code object that a frame runs. A comprehension counts as the function that contains it."""
    while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back and frame.f_code in frame.f_back.f_code.co_consts:
        frame = frame.f_back
    return frame.f_code


@cache
def is_user_file(filename: str) -> bool:
    """Returns whether a file lies outside torch, torch_npu, Triton and tolbot. An FX graph's code is torch's."""
    return not filename.startswith((*_LIBRARY_FOLDERS, "<eval_with_key>", contextlib.__file__))


@cache
def is_installed(filename: str) -> bool:
    return INSTALLED.search(filename) is not None


def locate(op: Op) -> None:
    """Stores on `op` the user's source line, the running modules, and whether this is a backward pass."""
    caller, modules = user_frame(), []
    if caller:
        op.code, op.line, op.instruction = _function_of(caller), caller.f_lineno, caller.f_lasti
    while caller and is_installed(caller.f_code.co_filename):
        caller = _nearest_user_frame(caller.f_back)
        op.project_call = caller and (caller.f_code.co_filename, caller.f_lineno)
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code is _MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    op.modules = (modules[-1], modules[0]) if modules else None
    node = torch._C._current_autograd_node()
    op.autograd_node = None if node is None else node._sequence_nr()


def link_to_forward(op: Op, makers: dict[int, Op]) -> None:
    """Links a built-in backward operator to its forward one. `makers` has the operator that made each autograd node."""
    # Autograd has made an operator's node by the time that the operator is dispatched.
    makers.setdefault(torch._C._autograd._get_sequence_nr() - 1, op)
    if op.autograd_node is None:
        return
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _RUN_BACKWARD and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    if not frame or frame.f_code is _RUN_BACKWARD:
        forward = makers.get(op.autograd_node)
        op.forward = forward and (forward.forward or forward)


def has_non_literal_data() -> bool:
    """Returns whether the data argument of the running `torch.tensor(...)` call is more than a literal."""
    frame = user_frame()
    call = frame and running_node(frame)
    return isinstance(call, ast.Call) and any(isinstance(n, ast.Name) for a in call.args[:1] for n in ast.walk(a))


def is_torch_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.")


def under_autocast(device: str) -> bool:
    """Returns whether autocast is enabled for this device type, or FSDP is applying its mixed precision policy.

    Inside the dispatcher autocast reads as off, so this looks at the state in which the dispatcher was entered.
    """
    if _is_called_by_fsdp():
        return True
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    if not depth:
        return False
    with torch.overrides.enable_reentrant_dispatch():
        return torch.is_autocast_enabled(device)


def _is_called_by_fsdp() -> bool:
    """Returns whether FSDP's own code calls the running operator, and not a module that it wraps."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _MODULE_CALL and not is_user_file(frame.f_code.co_filename):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("torch.distributed.fsdp.", "torch.nn.modules.")):
            return module.startswith("torch.distributed.")
        frame = frame.f_back
    return False
