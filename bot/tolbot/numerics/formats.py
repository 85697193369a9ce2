"""The floating-point formats that tolbot knows. Files and keys refer to them by name."""

from typing import NamedTuple


class NumberFormat(NamedTuple):
    name: str
    # The bits of the significand, including the implicit one.
    bits: int
    # The smallest normal number.
    tiny: float

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.bits)

    @property
    def is_narrow(self) -> bool:
        return self.bits < FLOAT32.bits

    @property
    def noise_threshold(self) -> float:
        """Returns the relative error up to which a change is only noise.

        Narrow formats accumulate in float32, so a new order of summation moves a result by one ulp. Wider formats
        accumulate in their own precision, and are allowed 16.
        """
        return self.eps * (1 if self.is_narrow else 16)


BFLOAT16 = NumberFormat("bfloat16", 8, 2.0**-126)
FLOAT16 = NumberFormat("float16", 11, 2.0**-14)
FLOAT32 = NumberFormat("float32", 24, 2.0**-126)
FLOAT64 = NumberFormat("float64", 53, 2.0**-1022)
_EXTENDED = NumberFormat("float128", 64, 0.0)
# The formats to which accelerators truncate float32 multiplicands.
TF32 = NumberFormat("TF32", 11, FLOAT32.tiny)
HF32 = NumberFormat("HF32", 12, FLOAT32.tiny)
# The accumulator in which Hopper sums fp8 products.
FP8_SUM = NumberFormat("14-bit", 14, FLOAT32.tiny)

_REAL = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64, _EXTENDED)
_COMPLEX = {"complex32": FLOAT16, "complex64": FLOAT32, "complex128": FLOAT64, "complex256": _EXTENDED}
# A complex dtype has the format of its parts.
FORMATS = {known.name: known for known in (*_REAL, TF32, HF32)} | _COMPLEX


def bits_of(dtype: str | None, default: int) -> int:
    """Returns the bits in the named dtype's significand, or `default` if it is not a known floating-point dtype."""
    known = FORMATS.get(dtype or "")
    return known.bits if known else default
