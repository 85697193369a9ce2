"""Python scalars that may have been rounded to float32 before an operator saw them."""

import math
import struct
from collections.abc import Iterable

from tolbot.numerics.formats import FLOAT32
from tolbot.numerics.thresholds import EXACT_LITERAL_DIGITS, EXTREME_SCALAR, MAX_LITERAL_DIGITS
from tolbot.shadow.tape.ops import Op


def numbers_in(ops: Iterable[Op]) -> set[float]:
    """Returns the Python floats, other than extreme ones, that these operators use. All must run in float64."""
    found: set[float] = set()
    for op in ops:
        given = [node.literal for node in op.trace.nodes] if op.trace else op.arguments.values()
        found.update(
            value for value in given if type(value) is float and 1 / EXTREME_SCALAR < abs(value) < EXTREME_SCALAR
        )
    return found


def is_exact_literal(number: float) -> bool:
    """Returns whether a number has so few digits that it is taken as exact, as `0.999` is."""
    return _has_digits(number, EXACT_LITERAL_DIGITS)


def scalar_uncertainty(number: float) -> float:
    """Returns how far the intended number may lie from this one: half a float32 ulp, or zero."""
    if is_exact_literal(number) or math.ldexp(math.frexp(number)[0], FLOAT32.bits // 2).is_integer():
        return 0.0
    if number != _in_float32(number):
        return _half_ulp(number) if _has_digits(number, MAX_LITERAL_DIGITS) else 0.0
    # It may be `1 - beta`, where `beta` was rounded first.
    complement = 1 - number
    is_complement = 0 < number < 0.5 and _in_float32(float(f"{complement:.{EXACT_LITERAL_DIGITS}g}")) == complement
    return _half_ulp(complement if is_complement else number)


def _has_digits(number: float, digits: int) -> bool:
    return float(f"{number:.{digits}g}") == number


def _in_float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _half_ulp(number: float) -> float:
    return math.ldexp(1, math.frexp(number)[1] - FLOAT32.bits - 1)
