"""Emulates an A100's TF32 on any CPU: float32 multiplicands lose their low 13 bits, and sums stay in float32.

The CPU kernels themselves are overridden. A dispatch mode would be simpler, but it switches `torch.compile` off.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from tolbot.devices import flags
from tolbot.numerics.formats import FLOAT32, TF32
from tolbot.tensors.internals.monkeypatch import override_kernel

Kernel = Callable[..., Any]

_KEPT_BITS = -(1 << FLOAT32.bits - TF32.bits)
_MATMUL, _CONVOLUTION = 0, 1
# The positions of each operator's multiplicands.
_MATMULS = {
    **dict.fromkeys(("mm", "mm.out", "bmm", "bmm.out"), (0, 1)),
    **{name + suffix: (1, 2) for name in ("addmm", "baddbmm", "addbmm") for suffix in ("", ".out", "_")},
    **dict.fromkeys(("_addmm_activation", "_addmm_activation.out"), (1, 2)),
}
# Every other convolution ends up in these two. `convolution` itself runs with the JIT's tracer on, which would record
# the truncation.
_CONVOLUTIONS = {"_convolution": (0, 1), "convolution_backward": (0, 1, 2)}

_installed: list[ExitStack] = []
_thread = threading.local()


def truncate(tensor: torch.Tensor) -> torch.Tensor:
    """Truncates float32 to 10 mantissa bits, toward zero, outside autograd. Other dtypes are returned unchanged."""
    if tensor.dtype != torch.float32:
        return tensor
    values = tensor.detach().resolve_neg()
    truncated = (values.view(torch.int32) & _KEPT_BITS).view(torch.float32)
    # A NaN whose payload lies in the lost bits would become an infinity.
    return truncated.masked_fill_(values.isnan(), torch.nan)


def is_emulated() -> bool:
    return bool(_installed)


def emulate(wanted: bool) -> None:
    """Installs or removes the emulation. While it is installed, PyTorch's TF32 flags govern it."""
    if wanted and not _installed:
        _installed.append(_install())
    elif not wanted and _installed:
        _installed.pop().close()


def _install() -> ExitStack:
    kernels = ExitStack()
    for flag, operators in (_MATMUL, _MATMULS), (_CONVOLUTION, _CONVOLUTIONS):
        for name, multiplicands in operators.items():
            override_kernel(kernels, name, "CPU", _override(name, flag, multiplicands), with_keyset=True)
    return kernels


def _override(name: str, flag: int, multiplicands: tuple[int, ...]) -> Kernel:
    """Returns a CPU kernel for `name` that truncates its multiplicands while the TF32 flag at index `flag` is on."""
    original: Any = torch.library.get_kernel(f"aten::{name}", "CPU")
    in_tf32 = _run_convolution_backward if name == "convolution_backward" else _run_truncated

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original.call_boxed, keys, **kwargs)
        # Some kernels are built from others. Only the outermost one's flag counts.
        nested, _thread.inside = getattr(_thread, "inside", False), True
        try:
            with torch._C.DisableTorchFunction():
                if nested or args[multiplicands[0]].dtype != torch.float32 or not flags.tf32_allowed()[flag]:
                    return run(*args)
                return in_tf32(run, args, multiplicands)
        finally:
            _thread.inside = nested

    return kernel


def _run_truncated(run: Kernel, args: tuple[Any, ...], multiplicands: tuple[int, ...]) -> Any:
    return run(*(truncate(arg) if index in multiplicands else arg for index, arg in enumerate(args)))


def _run_convolution_backward(run: Kernel, args: tuple[Any, ...], multiplicands: tuple[int, ...]) -> Any:
    """Runs `convolution_backward` in TF32, except for the bias gradient, a plain sum that TF32 does not affect."""
    *operands, (_, _, wants_bias) = args
    grad_input, grad_weight, grad_bias = _run_truncated(run, args, multiplicands)
    if wants_bias:
        grad_bias = run(*operands, [False, False, True])[2]
    return grad_input, grad_weight, grad_bias
