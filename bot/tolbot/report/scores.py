"""The phrases for findings about scores. All of them are plain text."""

from collections.abc import Iterator

from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.scores import ScoreEvidence

_LABELS = {
    Reason.SCORE_DROP: "a change beyond the score's noise",
    Reason.SCORE_STEP: "a step in the score's history",
    Reason.SCORE_SLIDE: "a slow slide of the score",
    Reason.TWO_LEVELS: "a score that jumps between two levels",
    Reason.MEAN_MISSES: "a mean that misses the limit",
    Reason.SHORT_HISTORY: "a miss with too short a history to judge",
    Reason.OVERSIZED: "more than the score's noise",
    Reason.NONFINITE: "NaN or infinity",
}


def cause(finding: Finding) -> str:
    """Returns the finding's cause in a few words."""
    label = next((_LABELS[reason] for reason in finding.reasons if reason in _LABELS), "the score's noise")
    if finding.score and (step := finding.score.step) and step.isalnum():
        label += f", at {step[:7]}"
    if finding.cause is not Cause.LOOSENED:
        return f"within {label}" if finding.cause is Cause.NOISE else f"{finding.cause}: {label}"
    if finding.because is None:
        return "loosened, but the old limit passes"
    return f"loosened for {label}" if finding.because is Cause.NOISE else f"loosening hides {label}"


def summary(score: ScoreEvidence) -> str:
    """Returns the value, and the mean and spread of its history."""
    value = f"Score {float(score.value):.4g}"
    if score.mean is None or score.std is None:
        return value
    return f"{value}, against {score.mean:.4g} ± {score.std:.2g} in {len(score.history)} runs of the default branch"


def changes(score: ScoreEvidence) -> list[tuple[str, str, str]]:
    """Returns (name, before, after) for each limit that a loosening moved, or that an edit would."""
    old, new = (score.previous, score.limits) if score.previous else (score.limits, score.proposed or score.limits)
    sides = ("lower limit", old.low, new.low), ("upper limit", old.high, new.high)
    shown = [(name, *("none" if at is None else f"{at:.6g}" for at in ends)) for name, *ends in sides]
    return [(name, before, after) for name, before, after in shown if before != after]


def cost(score: ScoreEvidence) -> Iterator[str]:
    """Yields what a change of limit gains and what it gives up."""
    if score.false_alarms and score.smallest_drop is not None:
        before, after = ("under 0.01%" if s < 1e-4 else f"{float(f'{s * 100:.2g}'):g}%" for s in score.false_alarms)
        yield f"False-alarm rate: {before} of runs before, {after} after."
        move = "rise" if score.limits.low is None else "drop"
        yield f"Smallest {move} that the new limit catches in 95% of runs: {score.smallest_drop:.2g}."
