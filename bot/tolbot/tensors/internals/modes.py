"""Keeps tolbot's own tensor work apart from the test's."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def unobserved() -> AbstractContextManager[None]:
    """Hides tolbot's own arithmetic from subclasses, modes, autograd and autocast."""
    return _Unobserved()


def read_float(value: Any) -> float:
    """Returns a number or a one-element array as a float, unobserved. It is cheaper than a full `unobserved()`."""
    with unobserved() if torch._C._len_torch_dispatch_stack() else torch._C.DisableTorchFunction():
        return float(value.item() if hasattr(value, "item") else value)


class _Unobserved:
    """A hand-written context manager, since a generator plus `torch.no_grad` costs as much as a small check."""

    __slots__ = ("_grad", "_guards")

    def __enter__(self) -> None:
        self._guards: list[Any] = [torch._C.DisableTorchFunction()]
        if torch._C._is_any_autocast_enabled():
            self._guards.append(torch._C._DisableAutocast())
        if torch._C._len_torch_dispatch_stack():
            self._guards.append(_disable_current_modes())
        for guard in self._guards:
            guard.__enter__()
        self._grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._grad)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
