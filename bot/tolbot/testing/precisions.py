"""Runs unchanged model code at another precision."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from tolbot.model.device_specs import has_float64
from tolbot.tensors.ratio import is_inexact

_CASTS = frozenset(("float", "half", "bfloat16"))
_DRAWS = frozenset(("rand", "randn", "rand_like", "randn_like"))
# These write their first argument, or read its bits or its attributes.
_AS_IT_IS = ("_", "view", "data_ptr", "backward")
_PRODUCTS = re.compile(
    r"linear|(__r?)?matmul(__)?|(add|badd)?b?mm|einsum|conv(_transpose)?[123]d|(lstm|gru)(_cell)?|rnn_(tanh|relu)"
    r"|scaled_dot_product_attention|multi_head_attention_forward"
)


def widen(value: Any) -> Any:
    """Floating-point tensors and dtypes become float64. Any tensor leaves a device that has none."""
    if isinstance(value, torch.dtype):
        return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value
    if not isinstance(value, torch.Tensor):
        return value
    value = value if value.is_meta or has_float64(value.device.type) else value.cpu()
    return value.to(widen(value.dtype)) if is_inexact(value) else value


class InFloat64(TorchFunctionMode):
    """Models often call `.float()` inside, or hold plain tensors. Either would put float32 error into the truth."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _CASTS:
            return widen(args[0]).double()
        if name in _DRAWS:  # A float64 draw would take other bits from the generator.
            asked = kwargs.get("dtype")
            return widen(func(*args, **kwargs | {"dtype": torch.float32 if asked in (None, torch.float64) else asked}))
        if name.endswith(_AS_IT_IS) or "out" in kwargs:
            return func(*args, **kwargs)
        result = func(*tree_map(widen, args), **tree_map(widen, kwargs))
        return widen(result) if type(result) is torch.Tensor else result


class RoundedProducts(TorchFunctionMode):
    """The least that autocast must cost: products round their operands and results, and all work stays in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._round = partial(tree_map_only, torch.Tensor, partial(round_through, dtype=dtype))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _PRODUCTS.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        return self._round(func(*self._round(args), **self._round(kwargs or {})))


def round_through(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    with torch.autocast(tensor.device.type, dtype):  # This tells diagnosis that the cast is meant.
        return tensor.to(dtype).float()
