"""An accelerator's libraries may choose a kernel by timing, so that each process has last bits of its own."""

import math

from tolbot.model.checks import Check
from tolbot.model.device_specs import CPU
from tolbot.numerics.thresholds import RETUNED_ERROR, RETUNED_VALUES


def may_be_retuned(one: Check | None, other: Check | None) -> bool:
    """Whether two processes' measurements of a check differ no more than that would explain."""
    if not (one and other and one.stats and other.stats) or one.device == CPU.name or one.calls > other.calls:
        return False
    first, second = one.stats, other.stats
    return (
        (one.passed, first.shape, first.nonfinite) == (other.passed, second.shape, second.nonfinite)
        and max(first.rmse, second.rmse) <= RETUNED_ERROR * min(first.rmse, second.rmse)
        and math.isclose(first.expected_rms, second.expected_rms, rel_tol=RETUNED_VALUES, abs_tol=first.rmse)
    )
