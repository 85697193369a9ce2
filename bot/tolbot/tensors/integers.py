"""Reads integers that a test compares, whether tensors, arrays or nested lists, as two tensors of one shape."""

from collections.abc import Callable
from typing import Any

import torch

# Fills the places that one operand lacks, as where a sequence ends early.
MISSING = -(1 << 52)
# Takes a tensor, an array or a flat list of integers, and returns a tensor of its shape.
Reader = Callable[[Any], torch.Tensor]


class SmallInteger(int):
    """Stands in for a small `int` in a replay, where it must be its own object and Python would share one."""

    __slots__ = ()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def holds_integers(value: Any) -> bool:
    """Returns whether it is an integer, a tensor or array of integers or float8 codes, or nested lists of those."""
    if type(value) in (list, tuple):
        return all(map(holds_integers, value))
    if type(value) is torch.Tensor:
        return is_discrete(value.dtype) and value.layout == torch.strided and not (value.is_meta or value.is_quantized)
    if _is_integer(value):
        return abs(int(value)) < -MISSING
    return type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "iu"


def is_discrete(dtype: torch.dtype) -> bool:
    """Returns whether the dtype holds tokens, indices or codes: it is an integer or a float8."""
    return dtype.itemsize == 1 if dtype.is_floating_point else not dtype.is_complex and dtype is not torch.bool


def values_of(part: Any) -> torch.Tensor:
    """Returns a tensor, an array or a flat list in float64 on the CPU."""
    if isinstance(part, torch.Tensor):
        return part.detach().cpu().double()
    return torch.tensor(part if isinstance(part, list) else part.astype(float), dtype=torch.float64, device="cpu")


def side_by_side(
    operands: tuple[Any, Any], *, broadcast: bool, read: Reader = values_of
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns what `read` gives for both operands, padded with `MISSING`. Raises `ValueError` if they don't line up.

    Operands that are no lists may `broadcast` instead.
    """
    first, second = (_dense(operand, read) for operand in operands)
    if broadcast and not any(isinstance(operand, list | tuple) for operand in operands):
        first, second = torch.broadcast_tensors(first, second)
        return first, second
    both = _stacked([first, second])
    return both[0], both[1]


def differing(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Returns a mask of the places where both operands of `side_by_side` have a value, and those differ."""
    return (first != second) & (first != MISSING) & (second != MISSING)


def _is_integer(value: Any) -> bool:
    return type(value) in (int, SmallInteger)


def _dense(value: Any, read: Reader) -> torch.Tensor:
    if _is_integer(value):
        return read([value])[0]
    if not isinstance(value, list | tuple):
        return read(value)
    if all(map(_is_integer, value)):
        return read(list(value))
    return _stacked([_dense(item, read) for item in value])


def _stacked(parts: list[torch.Tensor]) -> torch.Tensor:
    if len({part.ndim for part in parts}) > 1:
        raise ValueError("the lists are nested to different depths")
    shape = map(max, zip(*(part.shape for part in parts), strict=True))
    whole = parts[0].new_full((len(parts), *shape), MISSING)
    for at, part in enumerate(parts):
        whole[at].as_strided(part.shape, whole.stride()[1:]).copy_(part)
    return whole
