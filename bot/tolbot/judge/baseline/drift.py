"""Detects drift: an error that has grown by more than a change in rounding order would explain."""

import math
from typing import NamedTuple

from tolbot.judge.baseline.baseline import is_read_anew
from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.stats import Stats, figure
from tolbot.numerics.criteria import RATIO_RULE
from tolbot.numerics.noise import noise
from tolbot.numerics.thresholds import DRIFT, DRIFT_FOR_FEW, FEW_ELEMENTS, NOISE_FOR_FEW, RESIDUAL_SHARE


class Growth(NamedTuple):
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
    if before and (grown := beyond_base(judged, before)):
        return judged.finding(
            Cause.DRIFT,
            f"Less accurate than on the base: {grown}.",
            error_growth=figure(grown.factor),
            reasons=[Reason.DRIFT],
        )
    if grown := beyond_evidence(judged):
        message = f"Less accurate than its entry's evidence: {grown}."
        finding = judged.finding(Cause.DRIFT, message, error_growth=figure(grown.factor), reasons=[Reason.DRIFT])
        finding.on_base = before is not None and beyond_evidence(before) is not None
        return finding
    return None


def beyond_base(judged: JudgedCheck, before: JudgedCheck) -> Growth | None:
    """Returns the error statistic that drifted from the base's, if any. Larger values may have a larger error."""
    now, then = judged.check.stats, before.check.stats
    if (
        not now
        or not then
        or then.nonfinite
        or judged.check.dtype != before.check.dtype
        or is_read_anew(judged.check, before.check)
    ):
        return None
    if now.rmse <= then.rmse * DRIFT and now.max_abs <= then.max_abs * DRIFT:
        return None
    scale = max(now.expected_rms / then.expected_rms, 1) if then.expected_rms else 1
    if _grew(judged, now, now.rmse, then.rmse * scale, now.expected_rms):
        return Growth("the RMS error", then.rmse, now.rmse)
    if _grew(judged, now, now.max_abs, then.max_abs * scale, now.expected_max):
        return Growth("the greatest absolute difference", then.max_abs, now.max_abs)
    return None


def beyond_evidence(judged: JudgedCheck) -> Growth | None:
    """Returns the error statistic that drifted from the evidence of the check's entry, if any."""
    stats, evidence = judged.check.stats, judged.entry and judged.entry.evidence
    if not stats or not evidence:
        return None
    if "ratio" in evidence and (ratio := RATIO_RULE.error(stats)) is not None:
        grew = ratio > DRIFT * max(evidence["ratio"], 1)
        return Growth("the ratio to the reference's error", evidence["ratio"], ratio) if grew else None
    # `max_abs` is the greatest over many inputs and `rmse` is of one, so `max_abs` varies less between runs.
    if "max_abs" in evidence:
        grew = _grew(judged, stats, stats.max_abs, evidence["max_abs"], stats.expected_max)
        return Growth("the greatest absolute difference", evidence["max_abs"], stats.max_abs) if grew else None
    if "rmse" in evidence and _grew(judged, stats, stats.rmse, evidence["rmse"], stats.expected_rms):
        return Growth("the RMS error", evidence["rmse"], stats.rmse)
    return None


def _grew(judged: JudgedCheck, stats: Stats, error: float, earlier: float, magnitude: float) -> bool:
    """Returns whether `error` is well above `earlier`, and above the noise threshold for values of this magnitude."""
    few = stats.total < FEW_ELEMENTS
    if error <= earlier * (DRIFT_FOR_FEW if few else DRIFT):
        return False
    if not magnitude:  # A residual against zeros has no scale but its tolerance.
        return error > judged.tolerance.atol * RESIDUAL_SHARE
    return error > noise(judged.check.dtype, stats) * magnitude * (NOISE_FOR_FEW if few else 1)
