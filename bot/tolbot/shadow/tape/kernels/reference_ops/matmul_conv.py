"""Reference ops for the vendor-specific matmul, convolution and grid sampling operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp, gradients, reject_arguments
from tolbot.shadow.tape.trace import NoFloat64Error

_aten = torch.ops.aten
_BLOCK = 128


def _without_out_dtype(name: str, out_dtype: torch.dtype, **arguments: Any) -> Any:
    """Runs a matmul's `out_dtype` overload as its default overload, since everything is float64 here."""
    return getattr(_aten, name).default(**arguments)


def _scaled_mm(self: Tensor, mat2: Tensor, scale_a: Any, scale_b: Any, **options: Any) -> Tensor:
    """Implements `_scaled_mm`, and `_scaled_mm_v2`, which takes lists of scales."""
    reject_arguments(options, "scale_result", "contraction_dim")
    left, right = ([scale] if isinstance(scale, Tensor) else scale for scale in (scale_a, scale_b))
    if len(left) != 1 or len(right) != 1 or any([*options.get("swizzle_a", ()), *options.get("swizzle_b", ())]):
        raise NoFloat64Error("its scales are swizzled, or have two levels")
    product = _apply_scales(self, left[0]) @ _apply_scales(mat2, right[0])
    return product if options.get("bias") is None else product + options["bias"]


def _apply_scales(matrix: Tensor, scale: Tensor) -> Tensor:
    """Multiplies a matrix by its scales: a single one, one for each row or column, or one for each block."""
    if scale.numel() == 1:
        return matrix * scale.reshape(())
    if scale.dim() != 2:
        raise NoFloat64Error("its scales are swizzled")
    for dim, (size, scales) in enumerate(zip(matrix.shape, scale.shape, strict=True)):
        if scales == -(-size // _BLOCK):
            scale = scale.repeat_interleave(_BLOCK, dim).narrow(dim, 0, size)
        elif scales not in (1, size):
            raise NoFloat64Error(f"its scales are not for blocks of {_BLOCK}")
    return matrix * scale


def _matmul_backward(grad: Tensor, self: Tensor, other: Tensor, mask: Sequence[bool]) -> Any:
    return gradients(lambda left, right: [left @ right], (self, other), (grad,))


def _linear_backward(self: Tensor, grad_output: Tensor, weight: Tensor, output_mask: Sequence[bool]) -> Any:
    rows = grad_output.reshape(-1, len(weight))
    return grad_output @ weight, rows.T @ self.reshape(len(rows), -1), rows.sum(0)


def _convolution(weight: Tensor, transposed: bool = False, relu: bool = False, **given: Any) -> Tensor:
    image = given["self"] if "self" in given else given["input"]
    geometry = given["stride"], given["padding"], given["dilation"]
    output_padding = given.get("output_padding", [0] * (image.dim() - 2))
    # The depthwise operators have no `groups` argument.
    result = torch.convolution(
        image, weight, given.get("bias"), *geometry, transposed, output_padding, given.get("groups", image.shape[1])
    )
    if "z" in given:
        result = result + given["z"] * (1 if given["alpha"] is None else given["alpha"])
    return result.relu() if relu else result


def _convolution_backward(**given: Any) -> Any:
    return _aten.convolution_backward(**given, bias_sizes=[given["grad_output"].shape[1]])


def _grid(theta: Tensor, **size: int) -> Tensor:
    return functional.affine_grid(theta, [size[name] for name in "NCHW"], align_corners=True)


def _grid_backward(grad: Tensor, **size: int) -> Any:
    return gradients(lambda theta: [_grid(theta, **size)], [grad.new_zeros(size["N"], 2, 3)], [grad])


# cuDNN samples in one way only: bilinear, padded with zeros, and with aligned corners.
_SAMPLING = 0, 0, True

REFERENCE_OPS: dict[str, ReferenceOp] = {
    **{f"{name}.dtype": partial(_without_out_dtype, name) for name in ("mm", "bmm", "addmm", "baddbmm")},
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), _scaled_mm),
    "matmul_backward": _matmul_backward,
    "linear_backward": _linear_backward,
    **{
        f"{library}_convolution{kind}": partial(_convolution, transposed=kind == "_transpose", relu="relu" in kind)
        for library in ("cudnn", "miopen")
        for kind in ("", "_transpose", "_relu", "_add_relu")
    },
    **dict.fromkeys(
        ("miopen_depthwise_convolution", "_conv_depthwise2d", "conv_depthwise3d", "convolution_overrideable"),
        _convolution,
    ),
    "convolution_backward_overrideable": _convolution_backward,
    "cudnn_affine_grid_generator": _grid,
    "cudnn_affine_grid_generator_backward": _grid_backward,
    "cudnn_grid_sampler": lambda self, grid: _aten.grid_sampler_2d(self, grid, *_SAMPLING),
    "cudnn_grid_sampler_backward": lambda self, grid, grad_output: _aten.grid_sampler_2d_backward(
        grad_output, self, grid, *_SAMPLING, [True, True]
    ),
}
