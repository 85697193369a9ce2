"""Conversions that accept tensors, numpy arrays and Python numbers alike."""

from functools import cache
from typing import Any

import torch

from tolbot.numerics.formats import FLOAT64, bits_of

_NUMERIC = float, torch.Tensor, int, complex


def is_numeric(value: Any) -> bool:
    if isinstance(value, _NUMERIC):
        return True
    return type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"


def dtype_name(value: Any) -> str:
    if type(value) in (float, complex):
        return "float64" if type(value) is float else "complex128"
    dtype = getattr(value, "dtype", type(value).__name__)
    return _name_of(dtype) if type(dtype) is torch.dtype else str(dtype).removeprefix("torch.")


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(value: Any) -> torch.Tensor:
    """Returns `value` as a detached tensor, sharing memory if possible.

    Python numbers, and arrays of integers, booleans or extended precision, become float64 or complex128.
    """
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, int | float | complex):
        return torch.tensor(
            value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64, device="cpu"
        )
    import numpy

    array = numpy.asarray(value)
    if array.dtype.kind not in "fc" or bits_of(array.dtype.name, 64) > FLOAT64.bits:
        array = array.astype(complex if array.dtype.kind == "c" else float)
    elif not (array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.name, order="C")
    return torch.from_numpy(array)


def as_dense(value: Any) -> torch.Tensor:
    """Returns `value` as a tensor with a strided layout."""
    tensor = as_tensor(value)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()
