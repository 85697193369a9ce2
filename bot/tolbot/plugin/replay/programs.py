"""Notices when a test starts a program whose results it may go on to compare, as by running `torchrun` itself."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from multiprocessing.process import BaseProcess
from traceback import walk_stack
from types import FrameType
from typing import Any

from tolbot.capture.sites.code_kinds import CodeKind, CodeKinds, is_stdlib_or_pytest
from tolbot.tensors.internals.monkeypatch import Function, replace

_LAUNCHERS = re.compile(r"\b(torchrun|torch\.distributed|srun|mpirun|mpiexec|deepspeed|accelerate)\b(?!/)")
# Tests ask these about the checkout or the machine. They compute no results.
_QUERY = re.compile(r"(\S*/)?(git|nvcc|\w+-smi)( [^;&|\n]*)?")
_QUERYING_MODULES = ("platform", "ctypes.util", "uuid")


def notice_programs(stack: ExitStack, code_kinds: CodeKinds, on_start: Callable[[], None]) -> None:
    """Calls `on_start` for each process that test code starts, and each launcher of ranks that any code starts.

    Compilers and data loaders that a library starts don't count, and neither do queries such as `git rev-parse`.
    """

    def wrap(original: Function) -> Function:
        @wraps(original)
        def start(*args: Any, **kwargs: Any) -> Any:
            frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
            caller, command = next(filter(_is_a_caller, frames), None), _command_in(*args, kwargs.get("args"))
            if caller and (
                (code_kinds.of(caller) is CodeKind.TEST and not _QUERY.fullmatch(command))
                or str(caller.f_globals.get("__name__")).startswith(("torch.distributed.", "torch.multiprocessing."))
                or _LAUNCHERS.search(command)
            ):
                on_start()
            return original(*args, **kwargs)

        return start

    for owner, name in (subprocess.Popen, "__init__"), (os, "system"), (BaseProcess, "start"):
        replace(stack, owner, name, wrap)


def _is_a_caller(frame: FrameType) -> bool:
    """Returns whether a frame starts a process for its own ends, unlike those of `subprocess` or a pool."""
    return frame.f_globals.get("__name__") in _QUERYING_MODULES or not is_stdlib_or_pytest(frame.f_code.co_filename)


def _command_in(*arguments: object) -> str:
    """Returns the command among a call's arguments as one line, or nothing if there is none."""
    command = next((value for value in arguments if isinstance(value, str | bytes | list | tuple | os.PathLike)), "")
    return " ".join(map(str, command)) if isinstance(command, list | tuple) else str(command)
