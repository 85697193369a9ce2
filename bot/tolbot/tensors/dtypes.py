"""The precision of dtypes, and rounding to it, computed on float64 values."""

import math

import torch

from tolbot.numerics.formats import bits_of
from tolbot.numerics.thresholds import MAX_LITERAL_DIGITS, ROUND_VALUE_STEP


def bits(dtype: torch.dtype) -> int:
    """Returns the number of bits in the significand. Integer dtypes are exact, so they count as 64."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 64
    return bits_of(name_of(dtype), 0) or 1 - round(math.log2(torch.finfo(dtype).eps))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widest_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns float64 for a floating-point dtype, complex128 for a complex one, and any other dtype unchanged."""
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy in float64 or complex128. Integer and boolean tensors keep their dtype."""
    return tensor.to(widest_dtype(tensor.dtype), copy=True)


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the spacing of `dtype` at each of these float64 or complex128 values."""
    info = torch.finfo(dtype)
    size = values.abs().nan_to_num_(0.0, 0.0, 0.0).clamp_(min=info.tiny)
    return size.view(torch.int64).bitwise_and_(0x7FF << 52).view(torch.float64).mul_(info.eps)


def round_to_bits(flat: torch.Tensor, significand: int) -> torch.Tensor:
    """Rounds float64 values to the nearest with `significand` bits, without limiting the exponent's range."""
    dropped = 53 - significand
    return (flat.view(torch.int64) + (1 << dropped >> 1)).bitwise_and_(-1 << dropped).view(torch.float64)


def round_to_dtype(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds float64 values to `dtype`, and returns them in float64. Float8 saturates, as it does in kernels."""
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype).to(widest_dtype(dtype))


def looks_rounded(values: torch.Tensor) -> bool:
    """Returns whether any value needs over half of its dtype's significand. Values like 3 or 0.25 do not."""
    exact = widened(values).nan_to_num_(0.0, 0.0, 0.0)
    return not torch.equal(exact, round_to_bits(exact, bits(values.dtype) // 2))


def literal_precision(values: torch.Tensor) -> tuple[float, int] | None:
    """Returns the precision of values that look like decimal literals, or None if they don't.

    The result is half a unit in the last digit, and the number of significant digits in the largest value.
    """
    if not values.numel() or not (values.is_floating_point() or values.is_complex()):
        return 0.0, MAX_LITERAL_DIGITS
    values = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).cpu()
    exact = widened(values).nan_to_num_(0.0, 0.0, 0.0)
    largest, stored = float(exact.abs().amax()), exact.to(values.dtype)
    if not largest or bool(((exact / ROUND_VALUE_STEP).frac() == 0).all()):
        return 0.0, MAX_LITERAL_DIGITS  # Such as 3 or 0.25, which are meant exactly.
    integer_digits = math.floor(math.log10(largest)) + 1
    # Any value can be written with as many digits as its dtype's precision, so a longer match proves nothing.
    for digits in range(1, min(MAX_LITERAL_DIGITS, math.ceil(bits(values.dtype) * math.log10(2))) + 1):
        if abs(integer_digits) < 200 and torch.equal(
            exact.round(decimals=digits - integer_digits).to(values.dtype), stored
        ):
            return 10.0 ** (integer_digits - digits) / 2, digits
    return None
