"""Measures stored values as one more rounded run of the code that they are compared with, printed to some digits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tolbot.numerics.thresholds import MAX_LITERAL_DIGITS, MIN_LITERAL_DIGITS
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.opaque import OpaqueMeasurement, measure_opaque
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.tape.imported_values import OUTSIDE
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.tensors.dtypes import bits, literal_precision, looks_rounded, widened


class StoredSide(NamedTuple):
    """The side of a comparison that holds stored values."""

    side: int
    # Set if the values differ from the other side's float64 result by more than their printing explains.
    measured: OpaqueMeasurement | None = None
    # The test's source shows that the values are typed in or loaded.
    in_source: bool = False


def stored_sources(sides: Sequence[Side], index: int, in_source: int | None) -> list[Op]:
    """Returns the literals and loaded data that a side consists of, or nothing if it computes or is an input.

    `in_source` is the side that the test's source shows to be stored, if any. Only there do arrays, numbers and tensors
    from before the test count, since they may have been computed.
    """
    side = sides[index]
    # Where the source says so, stored values may be scaled to another unit.
    passing = (op for op in side.ops if op.traits.moves or (index == in_source and op.name in ("mul", "div")))
    sources = list(side.ops - {op for op in passing if op.kind is Kind.COMPUTED and op.reads})
    if in_source is None:
        is_stored = all(op.kind is Kind.DATA and op.name == "data" and op.code and not op.modules for op in sources)
    else:
        is_stored = index == in_source and all(op.name in ("data", OUTSIDE) for op in sources)
    return sources if is_stored and side.ops.isdisjoint(sides[1 - index].ops) else []


def printing_error(side: Side, dtype: torch.dtype) -> torch.Tensor | None:
    """Returns the error of printing each of a side's values, or None if no run in `dtype` printed them."""
    scaling = next((op for op in side.ops if op.is_arithmetic and op.inputs[0].size == side.ref.size), None)
    values = scaling.inputs[0].real if scaling else side.ref.real.to(side.working_dtype)
    error = _half_last_digit(values, dtype)
    return error if error is None or not scaling else error * (side.ref.real / values).abs().nan_to_num(0.0)


def _half_last_digit(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """Returns half a unit in the last printed digit of each value: of a fixed count of decimals, or of digits.

    Returns None for values that no run in `dtype` printed: exact ones such as 0.25, and those with too few digits.
    """
    half, digits = literal_precision(values) or (0.0, MAX_LITERAL_DIGITS)
    if digits < MIN_LITERAL_DIGITS or not (half or looks_rounded(values.to(dtype))):
        return None
    size = widened(values).abs().nan_to_num(0.0, 0.0, 0.0)
    decade = (10 ** size.log10().floor()).clamp(min=1e-300)
    # Any value matches with as many digits as its dtype holds, so only fewer show that it was printed.
    for count in range(MIN_LITERAL_DIGITS, min(digits, int(bits(values.dtype) * math.log10(2)))):
        printed = (size / decade).round(decimals=count - 1) * decade
        if torch.allclose(printed, size, rtol=2.0 ** -min(bits(values.dtype), 50), atol=0):
            return (decade * 10.0 ** (1 - count) / 2).clamp(min=half)
    return torch.full_like(size, half)


def measure_stored(evidence: Evidence, index: int, printing: torch.Tensor) -> OpaqueMeasurement:
    """Measures stored values as an opaque kernel of the other side's dtypes, less the error of printing them."""
    dtype = evidence.sides[1 - index].working_dtype
    measured = measure_opaque(evidence, index, dtype, dtype)
    return measured._replace(error=measured.error.sgn() * (measured.error.abs() - printing).clamp(min=0))
