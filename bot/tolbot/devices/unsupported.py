"""Keeps an accelerator that tolbot has no class for, such as MPS or XPU, from being recorded as the CPU."""

from contextlib import ExitStack
from functools import cache

import torch

from tolbot.model.device_specs import DEVICES
from tolbot.model.errors import NothingMeasuredError
from tolbot.tensors.internals.monkeypatch import never_compiled, override_kernel


def refuse_unsupported() -> None:
    """Raises if such an accelerator is present, since tests that pick their device would pick it."""
    if (name := _unsupported()) and torch.accelerator.is_available():
        raise NothingMeasuredError(
            f"--device auto: this machine's accelerator is {name}, which tolbot doesn't support. "
            f"Use --device cpu, which hides {name} from the tests."
        )


def hide_unsupported() -> None:
    """Makes such an accelerator look absent for the rest of this process. No variable hides MPS."""
    if name := _unsupported():
        _hide(name)


def _unsupported() -> str | None:
    """Returns the type of the accelerator that torch was built with or has loaded, if tolbot has no class for it."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator and accelerator.type not in DEVICES else None


@cache
def _hide(name: str) -> ExitStack:
    """Returns the owner of the kernels, which the cache keeps alive."""
    for module in (getattr(torch, name, None), getattr(torch.backends, name, None)):
        for query, answer in (("is_available", bool), ("device_count", int)):
            if hasattr(module, query):
                setattr(module, query, answer)

    def allocate(*args: object, **kwargs: object) -> None:
        raise RuntimeError(
            f"this test uses {name}, which tolbot doesn't support and --device cpu hides. "
            f"Skip the test unless `torch.{name}.is_available()`, or deselect it."
        )

    kernels = ExitStack()
    for operator in ("empty.memory_format", "empty_strided"):
        override_kernel(kernels, operator, torch._C._dispatch_key_for_device(name), never_compiled(allocate))
    return kernels
