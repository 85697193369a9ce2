"""Float64 forms of fused operators that exist only on accelerators. None keeps a result as it really was."""

import math
from collections.abc import Callable
from typing import Any

import torch

Results = tuple[torch.Tensor | None, ...]


def stand_in(name: str) -> Callable[..., Results] | None:
    if name.startswith("_scaled_dot_product") and "for_cpu" not in name:
        return attention_backward if name.endswith("backward") else attention
    return {"cudnn_batch_norm": _batch_norm, "miopen_batch_norm": _batch_norm}.get(name)


def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> Results:
    return (_weights(query, key, options) @ _for_each_head(value, query),)


def attention_backward(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> Results:
    grad = options["grad_out"] if "grad_out" in options else options["grad_out_"]
    weights = _weights(query, key, options)
    by_weight = grad @ _for_each_head(value, query).mT
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True)) * _scale(query, options)
    by_key, by_value = (g.unflatten(-3, (key.shape[-3], -1)).sum(-3) for g in (by_score.mT @ query, weights.mT @ grad))
    return by_score @ _for_each_head(key, query), by_key, by_value


def _weights(query: torch.Tensor, key: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    scores = query @ _for_each_head(key, query).mT * _scale(query, options)
    for name in ("attn_bias", "attn_mask"):
        scores = scores if options.get(name) is None else scores + options[name]
    if options.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1).nan_to_num(0.0)


def _scale(query: torch.Tensor, options: dict[str, Any]) -> float:
    return query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]  # type: ignore[no-any-return]


def _for_each_head(tensor: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def _batch_norm(exponential_average_factor: float, epsilon: float, **tensors: Any) -> Results:
    return torch.native_batch_norm(**tensors, momentum=exponential_average_factor, eps=epsilon)
