"""Dropout, which keeps the mask that it drew, and the fused optimizers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tolbot.shadow.tape.kernels.reference_ops.common import Keep, ReferenceOp
from tolbot.shadow.tape.trace import NoFloat64Error

_OPTIMISERS = ("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")


def _masked(values: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    if mask is None:
        raise NoFloat64Error("it draws random numbers")
    if mask.dtype == torch.uint8 and (mask.shape != values.shape or bool((mask > 1).any())):
        # Ascend packs it, with the first element in the lowest bit.
        bits = (mask.reshape(-1, 1) >> torch.arange(8)) & 1
        mask = bits.flatten()[: values.numel()].view(values.shape)
    return values * mask * scale


def _dropout(input: torch.Tensor, p: float, train: bool | None, drawn: torch.Tensor | None = None) -> torch.Tensor:
    return input.clone() if train is False else _masked(input, drawn, 0.0 if p == 1 else 1 / (1 - p))


def _rrelu(self: torch.Tensor, noise: torch.Tensor, drawn: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    if not options.get("training"):
        return torch.ops.aten.rrelu_with_noise(self, noise, **options)  # type: ignore[no-any-return]
    return _masked(self, drawn if drawn is None else noise.copy_(drawn), 1.0)


def _step(name: str, **arguments: Any) -> None:
    """The CPU's kernel takes float64, but for the two tensors of a gradient scaler."""
    for key in ("grad_scale", "found_inf"):
        arguments[key] = arguments[key].float() if arguments.get(key) is not None else None
    getattr(torch.ops.aten, f"{name}_")(**arguments)


def _second_result(_: Mapping[str, Any], result: Any) -> dict[str, Any]:
    return {"drawn": result[1].to("cpu", copy=True)}


FORMS: dict[str, ReferenceOp] = {
    "native_dropout": _dropout,
    "native_dropout_backward": lambda grad_output, mask, scale: _masked(grad_output, mask, scale),
    # Its `p` is the share that is kept.
    "_fused_dropout": lambda self, p, drawn=None, **_: _masked(self, drawn, 1 / p),
    "_masked_scale": lambda self, mask, scale: _masked(self, mask, scale),
    "rrelu_with_noise": _rrelu,
    # Its schema says that it writes.
    "record_stream": lambda **_: (),
    **{name: partial(_step, name) for name in _OPTIMISERS},
}
KEPT: dict[str, Keep] = {
    "native_dropout": _second_result,
    "_fused_dropout": _second_result,
    "rrelu_with_noise": lambda given, _: {"drawn": given["noise"].detach().to("cpu", copy=True)},
}
