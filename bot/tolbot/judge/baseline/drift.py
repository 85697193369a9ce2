"""Detects drift: an error that has grown by more than a change in rounding order would explain."""

import math
from typing import NamedTuple

from tolbot.judge.baseline.baseline import has_reinterpreted_rtol
from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.stats import Stats, json_float
from tolbot.numerics.criteria import RATIO_RULE
from tolbot.numerics.noise_threshold import relative_noise_threshold
from tolbot.numerics.thresholds import (
    DRIFT_RATIO,
    DRIFT_RATIO_FEW_ELEMENTS,
    FEW_ELEMENTS,
    NOISE_RATIO_FEW_ELEMENTS,
    RESIDUAL_DRIFT_SHARE,
)


class ErrorGrowth(NamedTuple):
    """An error statistic that grew: its name in words, and its earlier and current values."""

    what: str
    before: float
    now: float

    @property
    def factor(self) -> float:
        return self.now / self.before if self.before else math.inf

    def __str__(self) -> str:
        times = f" ({float(f'{self.factor:.2g}'):g}×)" if self.before else ""
        return f"{self.what} grew from {self.before:.3g} to {self.now:.3g}{times}"


def drift(judged: JudgedCheck, before: JudgedCheck | None) -> Finding | None:
    """Returns a `drift` finding if the error has grown beyond the base's, or else beyond its entry's evidence."""
    if before and (grown := growth_from_base(judged.on_own_input, before)):
        return judged.finding(
            Cause.DRIFT,
            f"Less accurate than on the base: {grown}.",
            error_growth=json_float(grown.factor),
            reasons=[Reason.DRIFT],
        )
    if grown := growth_from_evidence(judged.on_own_input):
        message = f"Less accurate than its entry's evidence: {grown}."
        finding = judged.finding(Cause.DRIFT, message, error_growth=json_float(grown.factor), reasons=[Reason.DRIFT])
        finding.on_base = before is not None and growth_from_evidence(before) is not None
        return finding
    return None


def growth_from_base(judged: JudgedCheck, before: JudgedCheck) -> ErrorGrowth | None:
    """Returns the error statistic that drifted from the base's, if any. Larger values may have a larger error."""
    now, then = judged.check.stats, before.check.stats
    if (
        not now
        or not then
        or then.nonfinite
        or judged.check.dtype != before.check.dtype
        or has_reinterpreted_rtol(judged.check, before.check)
    ):
        return None
    if now.rmse <= then.rmse * DRIFT_RATIO and now.max_abs <= then.max_abs * DRIFT_RATIO:
        return None
    scale = max(now.expected_rms / then.expected_rms, 1) if then.expected_rms else 1
    if _grew(judged, now, now.rmse, then.rmse * scale, now.expected_rms):
        return ErrorGrowth("the RMS error", then.rmse, now.rmse)
    if _grew(judged, now, now.max_abs, then.max_abs * scale, now.expected_max):
        return ErrorGrowth("the greatest absolute difference", then.max_abs, now.max_abs)
    return None


def growth_from_evidence(judged: JudgedCheck) -> ErrorGrowth | None:
    """Returns the error statistic that drifted from the evidence of the check's entry, if any."""
    stats, evidence = judged.check.stats, judged.entry and judged.entry.evidence
    if not stats or not evidence:
        return None
    if "ratio" in evidence and (ratio := RATIO_RULE.error(stats)) is not None:
        grew = ratio > DRIFT_RATIO * max(evidence["ratio"], 1)
        return ErrorGrowth("the ratio to the reference's error", evidence["ratio"], ratio) if grew else None
    # `max_abs` is the greatest over many inputs and `rmse` is of one, so `max_abs` varies less between runs.
    if "max_abs" in evidence:
        grew = _grew(judged, stats, stats.max_abs, evidence["max_abs"], stats.expected_max)
        return ErrorGrowth("the greatest absolute difference", evidence["max_abs"], stats.max_abs) if grew else None
    if "rmse" in evidence and _grew(judged, stats, stats.rmse, evidence["rmse"], stats.expected_rms):
        return ErrorGrowth("the RMS error", evidence["rmse"], stats.rmse)
    return None


def _grew(judged: JudgedCheck, stats: Stats, error: float, earlier: float, magnitude: float) -> bool:
    """Returns whether `error` is well above `earlier`, and above the noise threshold for values of this magnitude."""
    few = stats.total < FEW_ELEMENTS
    if error <= earlier * (DRIFT_RATIO_FEW_ELEMENTS if few else DRIFT_RATIO):
        return False
    if not magnitude:  # A residual against zeros has no scale but its tolerance.
        return error > judged.tolerance.atol * RESIDUAL_DRIFT_SHARE
    return error > relative_noise_threshold(judged.check.dtype, stats) * magnitude * (
        NOISE_RATIO_FEW_ELEMENTS if few else 1
    )
