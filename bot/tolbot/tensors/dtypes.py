"""What a dtype can hold, worked out on float64 values."""

import math

import torch

from tolbot.numerics.formats import bits_of
from tolbot.numerics.thresholds import ROUND_STEP, TYPED_DIGITS


def bits(dtype: torch.dtype) -> int:
    """Bits in the significand. Integers are exact, which counts as the most."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 64
    return bits_of(name_of(dtype), 0) or 1 - round(math.log2(torch.finfo(dtype).eps))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(wide(tensor.dtype), copy=True)


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The spacing of `dtype` at each of these float64 or complex128 values."""
    info = torch.finfo(dtype)
    size = values.abs().nan_to_num_(0.0, 0.0, 0.0).clamp_(min=info.tiny)
    return size.view(torch.int64).bitwise_and_(0x7FF << 52).view(torch.float64).mul_(info.eps)


def to_nearest(flat: torch.Tensor, significand: int) -> torch.Tensor:
    """Without the dtype's limits on the exponent."""
    dropped = 53 - significand
    return (flat.view(torch.int64) + (1 << dropped >> 1)).bitwise_and_(-1 << dropped).view(torch.float64)


def held_in(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Float64 values, rounded to `dtype`. A cast to float8 saturates, as kernels make it."""
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype).to(wide(dtype))


def looks_rounded(values: torch.Tensor) -> bool:
    """False if all fill only half of their dtype's bits, like 3 or 0.25."""
    exact = widened(values).nan_to_num_(0.0, 0.0, 0.0)
    return not torch.equal(exact, to_nearest(exact, bits(values.dtype) // 2))


def typed_precision(values: torch.Tensor) -> tuple[float, int] | None:
    """If these look typed in: half a unit of the last digit, and how many digits the largest has."""
    if not values.numel() or not (values.is_floating_point() or values.is_complex()):
        return 0.0, TYPED_DIGITS
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).cpu()
    exact = widened(values).nan_to_num_(0.0, 0.0, 0.0)
    largest, held = float(exact.abs().amax()), exact.to(values.dtype)
    if not largest or bool(((exact / ROUND_STEP).frac() == 0).all()):
        return 0.0, TYPED_DIGITS  # Such as 3 or 0.25, which are meant as they stand.
    lead = math.floor(math.log10(largest)) + 1
    # A value of any origin has a decimal form as long as its precision, and that proves nothing.
    for digits in range(1, min(TYPED_DIGITS, math.ceil(bits(values.dtype) * math.log10(2))) + 1):
        if abs(lead) < 200 and torch.equal(exact.round(decimals=digits - lead).to(values.dtype), held):
            return 10.0 ** (lead - digits) / 2, digits
    return None
