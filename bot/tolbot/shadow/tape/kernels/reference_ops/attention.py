"""Reference ops for fused attention.

They compute only the output and the gradients. What the real call saved for backward keeps its recorded values.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tolbot.shadow.tape.kernels.reference_ops.common import ReferenceOp, reject_arguments

_BOTTOM_RIGHT = 2  # The `custom_mask_type` of a causal mask aligned to the bottom right. 1 is the top left.
_UNSUPPORTED = ("dropout_p", "seqused_k", "seqlen_k", "alibi_slopes", "block_table", "window_size")


def _forward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> list[torch.Tensor]:
    return [_weights(query, key, options) @ _repeat_heads(value, query)]


def _backward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> list[torch.Tensor]:
    grad, bias = options["grad_out"] if "grad_out" in options else options["grad_out_"], _bias(options)
    weights = _weights(query, key, options)
    grad_weights = grad @ _repeat_heads(value, query).mT
    grad_logits = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    grad_scores = grad_logits * _scale(query, options)
    grad_key, grad_value = (
        g.unflatten(-3, (key.shape[-3], -1)).sum(-3) for g in (grad_scores.mT @ query, weights.mT @ grad)
    )
    grad_bias = [] if bias is None else [grad_logits.sum_to_size(bias.shape)]
    return [grad_scores @ _repeat_heads(key, query), grad_key, grad_value, *grad_bias]


def _weights(query: torch.Tensor, key: torch.Tensor, options: Mapping[str, Any]) -> torch.Tensor:
    """Returns the attention weights, after scale, bias, and causal or window mask. A fully masked row is zero."""
    reject_arguments(options, *_UNSUPPORTED)
    scores, bias = query @ _repeat_heads(key, query).mT * _scale(query, options), _bias(options)
    scores = scores if bias is None else scores + bias
    rows, columns = scores.shape[-2:]
    from_the_end = options.get("from_the_end") or options.get("custom_mask_type") == _BOTTOM_RIGHT
    ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows if from_the_end else 0)
    causal = options.get("is_causal") or options.get("custom_mask_type")
    for window, distance in (
        (options.get("window_size_left"), -ahead),
        (0 if causal else options.get("window_size_right"), ahead),
    ):
        scores = scores if window is None or window < 0 else scores.masked_fill(distance > window, -math.inf)
    return scores.softmax(-1).nan_to_num(0.0)


def _bias(options: Mapping[str, Any]) -> torch.Tensor | None:
    return options.get("attn_bias", options.get("bias"))  # type: ignore[no-any-return]


def _scale(query: torch.Tensor, options: Mapping[str, Any]) -> float:
    return query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]  # type: ignore[no-any-return]


def _repeat_heads(tensor: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Repeats the key or value heads to match the query's, for grouped-query attention."""
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def _unpacked(reference: Callable[..., list[torch.Tensor]], **options: Any) -> list[torch.Tensor]:
    """Runs `reference`, but rejects the packed variable-length sequences that the lower-level operators accept."""
    reject_arguments(options, "cum_seq_q", "cu_seqlens_q")
    return reference(**options)


def _sequence_major(reference: Callable[..., list[torch.Tensor]], **options: Any) -> list[torch.Tensor]:
    """Runs `reference` on unpacked tensors whose layout is (batch, sequence, heads, features)."""
    reject_arguments(options, "cum_seq_q", "cu_seqlens_q")
    for name in options.keys() & {"query", "key", "value", "grad_out", "grad_out_"}:
        options[name] = options[name].transpose(1, 2)
    results = reference(**options)
    return [*(result.transpose(1, 2) for result in results[:3]), *results[3:]]


REFERENCE_OPS: dict[str, ReferenceOp] = {
    # FlashAttention aligns its masks with the last key.
    "_scaled_dot_product_flash_attention": partial(_forward, from_the_end=True),
    "_scaled_dot_product_flash_attention_backward": partial(_backward, from_the_end=True),
    "_flash_attention_forward": partial(_sequence_major, _forward, from_the_end=True),
    "_flash_attention_backward": partial(_sequence_major, _backward, from_the_end=True),
    "_efficient_attention_forward": partial(_sequence_major, _forward),
    "_efficient_attention_backward": partial(_sequence_major, _backward),
    "_cudnn_attention_forward": partial(_unpacked, _forward),
    "_cudnn_attention_backward": partial(_unpacked, _backward),
    **{
        f"_scaled_dot_product_{backend}{direction}": reference
        for backend in ("efficient_attention", "cudnn_attention", "fused_attention_overrideable")
        for direction, reference in (("", _forward), ("_backward", _backward))
    },
}
