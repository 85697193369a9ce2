"""Detects float32 convolutions, the only operators for which CUDA and Ascend enable TF32 or HF32 by default.

A test that runs none is effectively in mode `strict`, as most are under plain pytest.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from tolbot.devices.base import Device
from tolbot.tensors.internals.monkeypatch import never_compiled, override_kernel

# The operators that obey the flag for convolutions, as Python and compiled code call them.
_OPERATORS = ("convolution", "_convolution", "convolution_backward", "_cudnn_rnn", "_cudnn_rnn_backward")
_HOOK = torch._C.DispatchKey.BackendSelect


class ConvolutionDetector:
    """Notices float32 convolutions on the device. It registers kernels, as a dispatch mode disables `torch.compile`."""

    def __init__(self, device: Device, stack: ExitStack) -> None:
        self.seen = False
        self._device = device
        below = torch._C._dispatch_keyset_full_after(_HOOK)

        @never_compiled
        def kernel(operator: Any, keys: Any, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                self.seen |= first.dtype == torch.float32 and first.device.type == device.name
                return operator.redispatch(keys & below, first, *args, **kwargs)

        for name in _OPERATORS:
            hook = partial(kernel, getattr(torch.ops.aten, name).default)
            override_kernel(stack, name, _HOOK.name, hook, with_keyset=True)

    def is_still_strict(self) -> bool:
        """Returns whether only the flag for convolutions is on, and no convolution has run."""
        return self._device.reduced_precision() == (False, True) and not self.seen


def why_not_strict(device: Device) -> str:
    """Returns a phrase that names the TF32 or HF32 flags that are on."""
    flags = [f"`{flag}`" for flag, on in zip(device.spec.reduced_flags, device.reduced_precision(), strict=True) if on]
    return f"{' and '.join(flags)} {'is' if len(flags) == 1 else 'are'} on"
