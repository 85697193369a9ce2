"""Finds the operators to which TF32 and HF32 can apply, and emulates their truncation in float64."""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tolbot.numerics.formats import FLOAT64, TF32
from tolbot.shadow.tape.schemas import COMPOSITE, base_name


class MatmulKind(Enum):
    """The kinds of matmul and convolution, which different flags control."""

    MATRIX = auto()
    VECTOR = auto()
    CONVOLUTION = auto()
    # cuDNN's RNNs follow the flag for convolutions, and other libraries' RNNs the flag for matmuls.
    RECURRENT = auto()


class ReducedPrecision(NamedTuple):
    """The kinds of float32 matmul and convolution whose operands a device truncates to TF32 or HF32."""

    matrix: bool = False
    convolution: bool = False
    vector: bool = False

    def truncates(self, kind: MatmulKind | None) -> bool:
        """Returns whether operators of this kind are truncated."""
        return {
            None: False,
            MatmulKind.MATRIX: self.matrix,
            MatmulKind.VECTOR: self.vector,
            MatmulKind.CONVOLUTION: self.convolution,
            MatmulKind.RECURRENT: self.matrix or self.convolution,
        }[kind]


class Truncation(NamedTuple):
    """A way to shorten multiplicands to `bits` significand bits: to nearest, or toward zero."""

    bits: int
    to_nearest: bool

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a float64 tensor rounded to float32 and then truncated. Other dtypes are returned unchanged."""
        if tensor.dtype != torch.float64:
            return tensor
        dropped, in_float32 = FLOAT64.bits - self.bits, tensor.float().double()
        truncated = (in_float32.view(torch.int64) + (self.to_nearest << dropped - 1)) & (-1 << dropped)
        return truncated.view(torch.float64).where(in_float32.isfinite(), in_float32)


# Truncating toward zero has a larger error than rounding to nearest, and a biased one.
WORST_TRUNCATION = Truncation(TF32.bits, to_nearest=False)

# For each matmul and convolution operator, the arguments that TF32 and HF32 truncate.
MULTIPLICANDS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), ("batch1", "batch2")),
    **dict.fromkeys(("convolution", "_convolution", "convolution_overrideable"), ("input", "weight")),
    **dict.fromkeys(("convolution_backward", "convolution_backward_overrideable"), ("grad_output", "input", "weight")),
    # torch_npu does not decompose these.
    "matmul": ("self", "other"),
    "matmul_backward": ("grad", "self", "other"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
}
# Substrings of the names of larger operators that contain matmuls or convolutions. The first match counts.
_KIND_BY_SUBSTRING = {
    **dict.fromkeys(("flatten_weight", "_thnn_fused", "convert"), None),
    "conv": MatmulKind.CONVOLUTION,
    **dict.fromkeys(("rnn", "lstm", "gru"), MatmulKind.RECURRENT),
    **dict.fromkeys(
        (
            *("attention", "transformer", "matrix_exp", "cdist", "euclidean_dist", "linear_combination"),
            *("affine_grid", "grouped_mm", "foreach_mm", "linalg_pinv", "linalg_lstsq"),
        ),
        MatmulKind.MATRIX,
    ),
}
_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CompositeExplicitAutograd, COMPOSITE)


def matmul_kind_of(name: str) -> MatmulKind | None:
    """Returns the kind of matmul or convolution that the named operator is or contains, if any."""
    if name in ("mv", "addmv"):
        return MatmulKind.VECTOR
    if name in ("linear", "linear_backward", "_trilinear") or (name in MULTIPLICANDS and "conv" not in name):
        return MatmulKind.MATRIX
    return next((kind for part, kind in _KIND_BY_SUBSTRING.items() if part in name), None)


class TruncatingMode(TorchDispatchMode):
    """A dispatch mode that truncates the operands of float64 matmuls and convolutions, inside larger operators too."""

    def __init__(self, truncation: Truncation) -> None:
        TorchDispatchMode.__init__(self)
        self._truncate, self._truncated_calls = truncation.apply, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, since nothing is compiled under this mode and importing the compiler takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = base_name(func), kwargs or {}
        if name in MULTIPLICANDS:
            self._truncated_calls += 1
            pairs = zip(func._schema.arguments, args, strict=False)
            return func(*(self._truncate(x) if a.name in MULTIPLICANDS[name] else x for a, x in pairs), **kwargs)
        key = next((key for key in _KEYS if func.has_kernel_for_dispatch_key(key)), None)
        if key is None or not (key is COMPOSITE or matmul_kind_of(name)):
            return func(*args, **kwargs)
        before = self._truncated_calls
        with self:
            result = func._op_dk(key, *args, **kwargs)
        if key is COMPOSITE or self._truncated_calls > before or func._schema.is_mutable:
            return result
        # Its matmuls don't go through the dispatcher, so run it again with its own inputs truncated.
        self._truncated_calls += 1
        return func(*tree_map_only(torch.Tensor, self._truncate, args), **kwargs)
