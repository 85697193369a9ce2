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
from typing import Any

from tolbot.capture.sites.code_kinds import CodeKind, CodeKinds, is_stdlib_or_pytest
from tolbot.tensors.internals.monkeypatch import Function, replace

_LAUNCHERS = re.compile(r"\b(torchrun|torch\.distributed|srun|mpirun|mpiexec|deepspeed|accelerate)\b(?!/)")


def notice_programs(stack: ExitStack, code_kinds: CodeKinds, on_start: Callable[[], None]) -> None:
    """Calls `on_start` for each process that test code starts, and each launcher of ranks that any code starts.

    Compilers and data loaders that a library starts don't count.
    """

    def wrap(original: Function) -> Function:
        @wraps(original)
        def start(*args: Any, **kwargs: Any) -> Any:
            frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
            caller = next((frame for frame in frames if not is_stdlib_or_pytest(frame.f_code.co_filename)), None)
            words = (*args, kwargs.get("args"))
            commands = [word for word in words if isinstance(word, str | bytes | list | tuple | os.PathLike)]
            if caller and (
                code_kinds.of(caller) is CodeKind.TEST
                or str(caller.f_globals.get("__name__")).startswith(("torch.distributed.", "torch.multiprocessing."))
                or _LAUNCHERS.search(str(commands))
            ):
                on_start()
            return original(*args, **kwargs)

        return start

    for owner, name in (subprocess.Popen, "__init__"), (os, "system"), (BaseProcess, "start"):
        replace(stack, owner, name, wrap)
