"""Reference ops for dropout and RReLU, which reuse the real call's random mask, and for the fused optimizers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp, SaveArguments
from tolbot.shadow.tape.trace import NoFloat64Error

_OPTIMISERS = ("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")


def _masked(values: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    if mask is None:
        raise NoFloat64Error("it draws random numbers")
    if mask.dtype == torch.uint8 and (mask.shape != values.shape or bool((mask > 1).any())):
        # Ascend packs the mask into bits, with the first element in the lowest bit.
        bits = (mask.reshape(-1, 1) >> torch.arange(8)) & 1
        mask = bits.flatten()[: values.numel()].view(values.shape)
    return values * mask * scale


def _dropout(input: torch.Tensor, p: float, train: bool | None, drawn: torch.Tensor | None = None) -> torch.Tensor:
    return input.clone() if train is False else _masked(input, drawn, 0.0 if p == 1 else 1 / (1 - p))


def _rrelu(self: torch.Tensor, noise: torch.Tensor, drawn: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    if not options.get("training"):
        return torch.ops.aten.rrelu_with_noise(self, noise, **options)  # type: ignore[no-any-return]
    return _masked(self, drawn if drawn is None else noise.copy_(drawn), 1.0)


def _optimizer_step(name: str, **arguments: Any) -> None:
    """Runs a fused optimizer's CPU kernel, which takes float64 except for the two tensors of a gradient scaler."""
    for key in ("grad_scale", "found_inf"):
        arguments[key] = arguments[key].float() if arguments.get(key) is not None else None
    getattr(torch.ops.aten, f"{name}_")(**arguments)


def _save_mask(_: Mapping[str, Any], result: Any) -> dict[str, Any]:
    return {"drawn": result[1].to("cpu", copy=True)}


REFERENCE_OPS: dict[str, ReferenceOp] = {
    "native_dropout": _dropout,
    "native_dropout_backward": lambda grad_output, mask, scale: _masked(grad_output, mask, scale),
    # Its `p` is the probability of keeping an element.
    "_fused_dropout": lambda self, p, drawn=None, **_: _masked(self, drawn, 1 / p),
    "_masked_scale": lambda self, mask, scale: _masked(self, mask, scale),
    "rrelu_with_noise": _rrelu,
    # It does nothing to the values, although its schema says that it writes.
    "record_stream": lambda **_: (),
    **{name: partial(_optimizer_step, name) for name in _OPTIMISERS},
}
SAVED_ARGUMENTS: dict[str, SaveArguments] = {
    "native_dropout": _save_mask,
    "_fused_dropout": _save_mask,
    "rrelu_with_noise": lambda given, _: {"drawn": given["noise"].detach().to("cpu", copy=True)},
}
