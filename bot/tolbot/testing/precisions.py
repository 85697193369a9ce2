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
_RANDOM_OPS = frozenset(("rand", "randn", "rand_like", "randn_like"))
# These write their first argument, or read its bits or its attributes.
_UNCONVERTED_SUFFIXES = ("_", "view", "data_ptr", "backward")
_MATMULS_AND_CONVOLUTIONS = re.compile(
    r"linear|(__r?)?matmul(__)?|(add|badd)?b?mm|einsum|conv(_transpose)?[123]d|(lstm|gru)(_cell)?|rnn_(tanh|relu)"
    r"|scaled_dot_product_attention|multi_head_attention_forward"
)


def widen(value: Any) -> Any:
    """Converts a floating-point tensor or dtype to float64. Any tensor on a device without float64 moves to the CPU."""
    if isinstance(value, torch.dtype):
        return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value
    if not isinstance(value, torch.Tensor):
        return value
    value = value if value.is_meta or has_float64(value.device.type) else value.cpu()
    return value.to(widen(value.dtype)) if is_inexact(value) else value


class InFloat64(TorchFunctionMode):
    """A mode that runs every operator in float64.

    Models often call `.float()` inside, or hold plain tensors. Either would add float32 error to the float64 result.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _CASTS:
            return widen(args[0]).double()
        if name in _RANDOM_OPS:  # A float64 draw would take other bits from the generator.
            requested = kwargs.get("dtype")
            return widen(
                func(*args, **kwargs | {"dtype": torch.float32 if requested in (None, torch.float64) else requested})
            )
        if name.endswith(_UNCONVERTED_SUFFIXES) or "out" in kwargs:
            return func(*args, **kwargs)
        result = func(*tree_map(widen, args), **tree_map(widen, kwargs))
        return widen(result) if type(result) is torch.Tensor else result


class EmulatedAutocast(TorchFunctionMode):
    """A mode that emulates autocast with only its unavoidable error.

    Matmuls and convolutions round their operands and results to `dtype`, and all arithmetic stays in float32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._round = partial(tree_map_only, torch.Tensor, partial(round_through, dtype=dtype))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _MATMULS_AND_CONVOLUTIONS.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        return self._round(func(*self._round(args), **self._round(kwargs or {})))


def round_through(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds a float32 tensor to `dtype` and back. Other dtypes are returned unchanged."""
    if tensor.dtype != torch.float32:
        return tensor
    with torch.autocast(tensor.device.type, dtype):  # This tells diagnosis that the cast is intended.
        return tensor.to(dtype).float()
