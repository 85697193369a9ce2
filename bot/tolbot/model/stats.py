"""The error statistics of one comparison."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tolbot.model.entries import Amount

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# JSON has no NaN or infinity. `float()` reads either form.
JsonFloat = float | Literal["nan", "inf"]


def json_float(value: float) -> JsonFloat:
    """Returns the value in a form that JSON can hold: itself, "nan", or "inf" for either infinity."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf"


class Point(Struct, frozen=True, gc=False):
    """One element of both operands. Complex values are given by magnitude."""

    index: tuple[Count, ...]
    actual: float
    expected: float


class Picture(Struct, frozen=True):
    """Small summaries of a failure, from which reports draw their charts."""

    # (k, count): how many differences lie in [10**(k/4), 10**((k+1)/4)). Equal elements are left out.
    histogram: Annotated[list[tuple[Annotated[int, Meta(ge=-1300, le=1240)], Count]], Meta(max_length=256)]
    # Mismatches for each cell. Columns split the last dimension; rows split all the others.
    grid: Annotated[list[Annotated[list[Count], Meta(max_length=64)]], Meta(max_length=64)]
    # In words, such as "only in row 3".
    where: str


class Stats(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The error statistics of one comparison.

    Differences cover every element that is finite on both sides, not only those that mismatch. `actual` is the first
    operand and `expected` the second, which `rtol` scales with.
    """

    shape: tuple[Count, ...]
    total: Count
    mismatched: Count
    max_abs: Amount
    max_rel: JsonFloat
    rmse: Amount
    expected_rms: Amount
    expected_max: Amount
    # The elements with the greatest absolute and the greatest relative difference.
    abs_at: Point | None = None
    rel_at: Point | None = None
    # (rtol, the least atol that passes with it), for each non-zero rtol that was of interest in the run.
    needs: Annotated[list[tuple[Amount, Amount]], Meta(max_length=16)] = []
    # Mismatches in which a side is NaN or infinite, and the worse of the two kinds.
    nonfinite: Count = 0
    nonfinite_kind: Literal["nan", "inf"] | None = None
    # Ratio rule only. `rmse` and `max_abs` are then against float64, as are these two errors of the reference.
    ref_rmse: Amount | None = None
    ref_max_abs: Amount | None = None
    needed_multiplier: JsonFloat | None = None
    cosine: float | None = None
    picture: Picture | None = None
    # For a bound whose error is not in the operands' own unit: a name from `numerics/scales.py`.
    scale: str | None = None
    # For a bound: its error metric for an all-zero output. None if unknown, or known only to exceed the limit.
    zeros_error: Amount | None = None

    def needed_atol(self, rtol: float) -> tuple[float, float]:
        """Returns a lower and an upper bound on the least atol that passes with `rtol`.

        They are equal where that rtol was measured. The required atol is convex and decreasing in rtol: chords between
        measured points lie above it, and each recorded element gives a line below it.
        """
        known = {0.0: self.max_abs, **dict(self.needs)}
        if math.isfinite(max_rel := float(self.max_rel)) and max_rel > 0:
            known.setdefault(max_rel, 0.0)
        if rtol in known:
            return known[rtol], known[rtol]
        left = max(r for r in known if r < rtol)
        right = min((r for r in known if r > rtol), default=None)
        high, low = known[left], known[left] - (rtol - left) * self.expected_max
        if right is not None:
            high += (known[right] - known[left]) * (rtol - left) / (right - left)
            low = max(low, known[right])
        for point in filter(None, (self.abs_at, self.rel_at)):
            low = max(low, abs(point.actual - point.expected) - rtol * abs(point.expected))
        return min(max(low, 0.0), high), high
