"""The noise threshold, below which an error means nothing."""

import math

from tolbot.model.stats import Stats
from tolbot.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FORMATS


def relative_noise_threshold(dtype: str | None, stats: Stats) -> float:
    """Returns the relative error up to which a check's error is only noise.

    Tests often upcast both operands before comparing them, so a narrower format counts if it holds the recorded values
    exactly.
    """
    threshold = FORMATS.get(dtype or "", FLOAT32).noise_threshold
    values = [value for point in (stats.abs_at, stats.rel_at) if point for value in (point.actual, point.expected)]
    if stats.max_abs and values:
        for narrower in (BFLOAT16, FLOAT16, FLOAT32):
            if all(math.ldexp(math.frexp(value)[0], narrower.bits).is_integer() for value in values):
                return max(threshold, narrower.noise_threshold)
    return threshold
