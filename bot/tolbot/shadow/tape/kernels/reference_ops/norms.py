"""Reference ops for cuDNN's and MIOpen's batch norm, the steps of `SyncBatchNorm`, and the fused RMS norm."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp, SaveArguments

_aten = torch.ops.aten


def _batch_norm(exponential_average_factor: float, epsilon: float, **tensors: Any) -> Any:
    return torch.native_batch_norm(**tensors, momentum=exponential_average_factor, eps=epsilon)


def _batch_norm_backward(input: Tensor, grad_output: Tensor, weight: Tensor, epsilon: float, **saved: Any) -> Any:
    """Implements the backward pass, which is for training only. Its `save_var` is the inverse standard deviation."""
    statistics = None, None, saved["save_mean"], saved["save_var"]
    return _aten.native_batch_norm_backward(grad_output, input, weight, *statistics, True, epsilon, [True] * 3)


def _rows_by_channel(tensor: Tensor) -> Tensor:
    """Reshapes a tensor to one row for each channel."""
    return tensor.transpose(0, 1).reshape(tensor.shape[1], -1)


def _broadcast_channels(like: Tensor, per_channel: Tensor | None, default: float = 0.0) -> Tensor | float:
    """Reshapes per-channel values to broadcast against `like`. Returns `default` if there are none."""
    return default if per_channel is None else per_channel.view(-1, *[1] * (like.dim() - 2))


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_rows_by_channel(input), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(mean: Tensor, invstd: Tensor, momentum: float, eps: float, **given: Any) -> tuple[Tensor, Tensor]:
    """Combines the statistics of all processes, one in each row, and updates the running statistics."""
    counts = (given["counts"] if "counts" in given else mean.new_full((len(mean),), given["count"]))[:, None]
    total = counts.sum()
    centre = (mean * counts).sum(0) / total
    squares = ((invstd**-2 - eps + (mean - centre) ** 2) * counts).sum(0)
    for name, value in ("running_mean", centre), ("running_var", squares / (total - 1)):
        if given[name] is not None:
            given[name].lerp_(value, momentum)
    return centre, (squares / total + eps).rsqrt()


def _normalise(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, **_: Any
) -> Any:
    return (input - _broadcast_channels(input, mean)) * _broadcast_channels(input, invstd) * _broadcast_channels(
        input, weight, 1
    ) + _broadcast_channels(input, bias)


def _backward_reduce(grad_out: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, **_: Any) -> list[Tensor]:
    sum_dy, sum_dy_xmu = (
        _rows_by_channel(grad_out).sum(1),
        _rows_by_channel(grad_out * (input - _broadcast_channels(input, mean))).sum(1),
    )
    return [sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()]


def _backward_elements(grad_out: Tensor, input: Tensor, invstd: Tensor, count: Tensor, **given: Any) -> Any:
    slope = _broadcast_channels(input, given["sum_dy_xmu"] * invstd**2 / count.sum())
    centred = (
        grad_out
        - _broadcast_channels(input, given["sum_dy"] / count.sum())
        - (input - _broadcast_channels(input, given["mean"])) * slope
    )
    return centred * _broadcast_channels(input, invstd) * _broadcast_channels(input, given["weight"], 1)


def _last_dims(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None, in_float64: bool = False
) -> tuple[Tensor, Tensor]:
    """Implements `_fused_rms_norm`. The default `eps` is that of the precision in which the real call worked."""
    eps = torch.finfo(torch.float64 if in_float64 else torch.float32).eps if eps is None else eps
    rstd = (input.square().mean(_last_dims(normalized_shape), keepdim=True) + eps).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(
    grad_out: Tensor, input: Tensor, normalized_shape: Sequence[int], rstd: Tensor, weight: Tensor | None, **_: Any
) -> tuple[Tensor, Tensor]:
    normed, scaled = input * rstd, grad_out * (1 if weight is None else weight)
    along = (scaled * normed).mean(_last_dims(normalized_shape), keepdim=True)
    return (scaled - normed * along) * rstd, (grad_out * normed).sum_to_size(normalized_shape)


def _save_precision(given: Mapping[str, Any], _: Any) -> dict[str, Any]:
    return {"in_float64": given["input"].dtype == torch.float64}


REFERENCE_OPS: dict[str, ReferenceOp] = {
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm"), _batch_norm),
    **dict.fromkeys(("cudnn_batch_norm_backward", "miopen_batch_norm_backward"), _batch_norm_backward),
    **dict.fromkeys(("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"), _gather_stats),
    "batch_norm_stats": _stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elements,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
SAVED_ARGUMENTS: dict[str, SaveArguments] = {"_fused_rms_norm": _save_precision}
