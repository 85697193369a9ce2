"""Both vendors cut convolutions short by default, and nothing else. So under plain pytest most tests are `strict`."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from tolbot.devices.base import Device
from tolbot.tensors.internals.monkeypatch import never_compiled

# All that follow the flag for convolutions, as Python and compiled code reach them.
_OPERATORS = ("convolution", "_convolution", "convolution_backward", "_cudnn_rnn", "_cudnn_rnn_backward")
_HOOK = torch._C.DispatchKey.BackendSelect


class Convolutions:
    """Notices float32 convolutions on the device. A dispatch mode would switch `torch.compile` off."""

    def __init__(self, device: Device, stack: ExitStack) -> None:
        self.seen = False
        self._device = device
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        below = torch._C._dispatch_keyset_full_after(_HOOK)

        @never_compiled
        def kernel(operator: Any, keys: Any, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                self.seen |= first.dtype == torch.float32 and first.device.type == device.name
                return operator.redispatch(keys & below, first, *args, **kwargs)

        with warnings.catch_warnings(action="ignore"):
            for name in _OPERATORS:
                library.impl(name, partial(kernel, getattr(torch.ops.aten, name).default), _HOOK.name, with_keyset=True)

    def is_still_strict(self) -> bool:
        """Whether the only flag that is on has had nothing to work on."""
        return self._device.reduced_precision() == (False, True) and not self.seen


def why_not_strict(device: Device) -> str:
    """Names the flags that are on."""
    flags = [f"`{flag}`" for flag, on in zip(device.spec.reduced_flags, device.reduced_precision(), strict=True) if on]
    return f"{' and '.join(flags)} {'is' if len(flags) == 1 else 'are'} on"
