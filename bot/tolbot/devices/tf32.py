"""An A100's TF32 on any CPU: float32 multiplicands lose their low 13 bits, and sums stay in float32.

The CPU kernels themselves are overridden. A dispatch mode would be simpler, but it switches `torch.compile` off.
"""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tolbot.devices import flags
from tolbot.numerics.formats import FLOAT32, TF32

Kernel = Callable[..., Any]

_KEPT_BITS = -(1 << FLOAT32.bits - TF32.bits)
_MATMUL, _CONVOLUTION = 0, 1
# The positions of each operator's multiplicands.
_PRODUCTS = {
    **dict.fromkeys(("mm", "mm.out", "bmm", "bmm.out"), (0, 1)),
    **{name + form: (1, 2) for name in ("addmm", "baddbmm", "addbmm") for form in ("", ".out", "_")},
    **dict.fromkeys(("_addmm_activation", "_addmm_activation.out"), (1, 2)),
}
# Every other form ends in these two. `convolution` itself runs with the JIT's tracer on, which would record the cut.
_CONVOLUTIONS = {"_convolution": (0, 1), "convolution_backward": (0, 1, 2)}

_libraries: list[torch.library.Library] = []
_thread = threading.local()


def truncate(tensor: torch.Tensor) -> torch.Tensor:
    """Cuts float32 to 10 mantissa bits, toward zero, outside autograd. Other dtypes are returned as they are."""
    if tensor.dtype != torch.float32:
        return tensor
    values = tensor.detach().resolve_neg()
    cut = (values.view(torch.int32) & _KEPT_BITS).view(torch.float32)
    # A NaN whose payload lies in the lost bits would become an infinity.
    return cut.masked_fill_(values.isnan(), torch.nan)


def is_emulated() -> bool:
    return bool(_libraries)


def emulate(wanted: bool) -> None:
    """Installs or removes the emulation. While it is installed, PyTorch's TF32 flags govern it."""
    if wanted and not _libraries:
        _libraries.append(_install())
    elif not wanted and _libraries:
        _libraries.pop()._destroy()


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for flag, operators in (_MATMUL, _PRODUCTS), (_CONVOLUTION, _CONVOLUTIONS):
            for name, multiplicands in operators.items():
                library.impl(name, _override(name, flag, multiplicands), "CPU", with_keyset=True)
    return library


def _override(name: str, flag: int, multiplicands: tuple[int, ...]) -> Kernel:
    original: Any = torch.library.get_kernel(f"aten::{name}", "CPU")
    in_tf32 = _gradients if name == "convolution_backward" else _product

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


def _product(run: Kernel, args: tuple[Any, ...], multiplicands: tuple[int, ...]) -> Any:
    return run(*(truncate(arg) if index in multiplicands else arg for index, arg in enumerate(args)))


def _gradients(run: Kernel, args: tuple[Any, ...], multiplicands: tuple[int, ...]) -> Any:
    """The bias gradient is a plain sum, which TF32 does not touch."""
    *operands, (_, _, wants_bias) = args
    of_input, of_weight, of_bias = _product(run, args, multiplicands)
    if wants_bias:
        of_bias = run(*operands, [False, False, True])[2]
    return of_input, of_weight, of_bias
