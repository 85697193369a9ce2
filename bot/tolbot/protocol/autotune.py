"""Allows for autotuning: an accelerator's libraries may choose kernels by timing, so last bits vary by process."""

import math

from tolbot.model.checks import Check
from tolbot.model.device_specs import CPU
from tolbot.numerics.thresholds import AUTOTUNE_ERROR_RATIO, AUTOTUNE_RMS_RTOL


def may_be_retuned(earlier: Check | None, later: Check | None) -> bool:
    """Returns whether two processes' measurements of a check differ no more than autotuning would explain."""
    if (
        not (earlier and later and earlier.stats and later.stats)
        or earlier.device == CPU.name
        or earlier.calls > later.calls
    ):
        return False
    first, second = earlier.stats, later.stats
    return (
        (earlier.passed, first.shape, first.nonfinite) == (later.passed, second.shape, second.nonfinite)
        and max(first.rmse, second.rmse) <= AUTOTUNE_ERROR_RATIO * min(first.rmse, second.rmse)
        and math.isclose(first.expected_rms, second.expected_rms, rel_tol=AUTOTUNE_RMS_RTOL, abs_tol=first.rmse)
    )
