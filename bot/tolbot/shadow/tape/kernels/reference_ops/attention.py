"""Fused attention. Only its result and its gradients are worked out: what it keeps for backward stays as it was."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp, refuse

_BOTTOM_RIGHT = 2  # As `custom_mask_type`. 1 is the top left.
_UNFOLLOWED = ("dropout_p", "seqused_k", "seqlen_k", "alibi_slopes", "block_table", "window_size")


def _forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> list[torch.Tensor]:
    return [_weights(query, key, options) @ _for_each_head(value, query)]


def _backward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> list[torch.Tensor]:
    grad, bias = options["grad_out"] if "grad_out" in options else options["grad_out_"], _bias(options)
    weights = _weights(query, key, options)
    by_weight = grad @ _for_each_head(value, query).mT
    by_sum = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True))
    by_score = by_sum * _scale(query, options)
    by_key, by_value = (g.unflatten(-3, (key.shape[-3], -1)).sum(-3) for g in (by_score.mT @ query, weights.mT @ grad))
    by_bias = [] if bias is None else [by_sum.sum_to_size(bias.shape)]
    return [by_score @ _for_each_head(key, query), by_key, by_value, *by_bias]


def _weights(query: torch.Tensor, key: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    refuse(options, *_UNFOLLOWED)
    scores, bias = query @ _for_each_head(key, query).mT * _scale(query, options), _bias(options)
    scores = scores if bias is None else scores + bias
    rows, columns = scores.shape[-2:]
    from_the_end = options.get("from_the_end") or options.get("custom_mask_type") == _BOTTOM_RIGHT
    ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows if from_the_end else 0)
    causal = options.get("is_causal") or options.get("custom_mask_type")
    for most, distance in (
        (options.get("window_size_left"), -ahead),
        (0 if causal else options.get("window_size_right"), ahead),
    ):
        scores = scores if most is None or most < 0 else scores.masked_fill(distance > most, -math.inf)
    return scores.softmax(-1).nan_to_num(0.0)


def _bias(options: Mapping[str, Any]) -> torch.Tensor | None:
    return options.get("attn_bias", options.get("bias"))  # type: ignore[no-any-return]


def _scale(query: torch.Tensor, options: Mapping[str, Any]) -> float:
    return query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]  # type: ignore[no-any-return]


def _for_each_head(tensor: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def _unpacked(form: Callable[..., list[torch.Tensor]], **options: Any) -> list[torch.Tensor]:
    """The lower operators also take sequences of several lengths, end to end."""
    refuse(options, "cum_seq_q", "cu_seqlens_q")
    return form(**options)


def _heads_after_positions(form: Callable[..., list[torch.Tensor]], **options: Any) -> list[torch.Tensor]:
    refuse(options, "cum_seq_q", "cu_seqlens_q")
    for name in options.keys() & {"query", "key", "value", "grad_out", "grad_out_"}:
        options[name] = options[name].transpose(1, 2)
    results = form(**options)
    return [*(result.transpose(1, 2) for result in results[:3]), *results[3:]]


FORMS: dict[str, ReferenceOp] = {
    # FlashAttention aligns its masks with the last key.
    "_scaled_dot_product_flash_attention": partial(_forward, from_the_end=True),
    "_scaled_dot_product_flash_attention_backward": partial(_backward, from_the_end=True),
    "_flash_attention_forward": partial(_heads_after_positions, _forward, from_the_end=True),
    "_flash_attention_backward": partial(_heads_after_positions, _backward, from_the_end=True),
    "_efficient_attention_forward": partial(_heads_after_positions, _forward),
    "_efficient_attention_backward": partial(_heads_after_positions, _backward),
    "_cudnn_attention_forward": partial(_unpacked, _forward),
    "_cudnn_attention_backward": partial(_unpacked, _backward),
    **{
        f"_scaled_dot_product_{backend}{direction}": form
        for backend in ("efficient_attention", "cudnn_attention", "fused_attention_overrideable")
        for direction, form in (("", _forward), ("_backward", _backward))
    },
}
