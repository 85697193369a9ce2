"""Python scalars that may have been rounded to float32 before an operator saw them."""

import math
import struct
from collections.abc import Iterable

from tolbot.numerics.formats import FLOAT32
from tolbot.numerics.thresholds import EXTREME_SCALAR, MEANT_DIGITS, TYPED_DIGITS
from tolbot.shadow.tape.ops import Op


def numbers_in(ops: Iterable[Op]) -> set[float]:
    """Of operators that vetting has seen run."""
    found: set[float] = set()
    for op in ops:
        given = [node.literal for node in op.trace.nodes] if op.trace else op.arguments.values()
        found.update(
            value for value in given if type(value) is float and 1 / EXTREME_SCALAR < abs(value) < EXTREME_SCALAR
        )
    return found


def is_meant(number: float) -> bool:
    return _has_digits(number, MEANT_DIGITS)


def looseness(number: float) -> float:
    """How far the number that was meant may lie from it: half of float32's last bit, or nothing."""
    if is_meant(number) or math.ldexp(math.frexp(number)[0], FLOAT32.bits // 2).is_integer():
        return 0.0
    if number != _in_float32(number):
        return _half_ulp(number) if _has_digits(number, TYPED_DIGITS) else 0.0
    # As `1 - beta` is, where `beta` was rounded first.
    rest = 1 - number
    is_the_rest = 0 < number < 0.5 and _in_float32(float(f"{rest:.{MEANT_DIGITS}g}")) == rest
    return _half_ulp(rest if is_the_rest else number)


def _has_digits(number: float, digits: int) -> bool:
    return float(f"{number:.{digits}g}") == number


def _in_float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _half_ulp(number: float) -> float:
    return math.ldexp(1, math.frexp(number)[1] - FLOAT32.bits - 1)
