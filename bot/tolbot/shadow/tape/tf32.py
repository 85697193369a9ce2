"""Where TF32 and HF32 can be at work, and what they would do there."""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tolbot.numerics.formats import FLOAT64, TF32
from tolbot.shadow.tape.schemas import COMPOSITE, base_name


class Products(Enum):
    MATRIX = auto()
    VECTOR = auto()
    CONVOLUTION = auto()
    # cuDNN's follow the flag for convolutions, and the others' that for matrices.
    RECURRENT = auto()


class ReducedPrecision(NamedTuple):
    """Which float32 products a device is cutting short."""

    matrix: bool = False
    convolution: bool = False
    vector: bool = False

    def cuts(self, products: Products | None) -> bool:
        return {
            None: False,
            Products.MATRIX: self.matrix,
            Products.VECTOR: self.vector,
            Products.CONVOLUTION: self.convolution,
            Products.RECURRENT: self.matrix or self.convolution,
        }[products]


class Truncation(NamedTuple):
    """A way to shorten multiplicands."""

    bits: int
    to_nearest: bool

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.float64:
            return tensor
        dropped, held = FLOAT64.bits - self.bits, tensor.float().double()
        cut = (held.view(torch.int64) + (self.to_nearest << dropped - 1)) & (-1 << dropped)
        return cut.view(torch.float64).where(held.isfinite(), held)


# It errs more than rounding does, and to one side.
WORST_TRUNCATION = Truncation(TF32.bits, to_nearest=False)

MULTIPLICANDS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), ("batch1", "batch2")),
    **dict.fromkeys(("convolution", "_convolution", "convolution_overrideable"), ("input", "weight")),
    **dict.fromkeys(("convolution_backward", "convolution_backward_overrideable"), ("grad_output", "input", "weight")),
    # torch_npu keeps these whole.
    "matmul": ("self", "other"),
    "matmul_backward": ("grad", "self", "other"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
}
# Parts of the names of larger operators that have products inside. The first that fits counts.
_INSIDE = {
    **dict.fromkeys(("flatten_weight", "_thnn_fused", "convert"), None),
    "conv": Products.CONVOLUTION,
    **dict.fromkeys(("rnn", "lstm", "gru"), Products.RECURRENT),
    **dict.fromkeys(
        (
            *("attention", "transformer", "matrix_exp", "cdist", "euclidean_dist", "linear_combination"),
            *("affine_grid", "grouped_mm", "foreach_mm", "linalg_pinv", "linalg_lstsq"),
        ),
        Products.MATRIX,
    ),
}
_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CompositeExplicitAutograd, COMPOSITE)


def products_in(name: str) -> Products | None:
    if name in ("mv", "addmv"):
        return Products.VECTOR
    if name in ("linear", "linear_backward", "_trilinear") or (name in MULTIPLICANDS and "conv" not in name):
        return Products.MATRIX
    return next((products for part, products in _INSIDE.items() if part in name), None)


class TruncatingMode(TorchDispatchMode):
    """Cuts the multiplicands of float64 products short, inside larger operators too."""

    def __init__(self, cut: Truncation) -> None:
        TorchDispatchMode.__init__(self)
        self._cut, self._products = cut.of, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under it, and importing the compiler takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = base_name(func), kwargs or {}
        if name in MULTIPLICANDS:
            self._products += 1
            pairs = zip(func._schema.arguments, args, strict=False)
            return func(*(self._cut(x) if a.name in MULTIPLICANDS[name] else x for a, x in pairs), **kwargs)
        key = next((key for key in _KEYS if func.has_kernel_for_dispatch_key(key)), None)
        if key is None or not (key is COMPOSITE or products_in(name)):
            return func(*args, **kwargs)
        before = self._products
        with self:
            result = func._op_dk(key, *args, **kwargs)
        if key is COMPOSITE or self._products > before or func._schema.is_mutable:
            return result
        # It multiplies out of sight.
        self._products += 1
        return func(*tree_map_only(torch.Tensor, self._cut, args), **kwargs)
