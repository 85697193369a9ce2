"""Measures how much of a tolerance its checks need."""

from collections.abc import Sequence

from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import RATIO_RULE, criterion_of
from tolbot.numerics.noise_threshold import relative_noise_threshold
from tolbot.numerics.sizing import rounded, scaled
from tolbot.numerics.thresholds import FEW_ELEMENTS

# A tolerance is slack if it is this many times what its checks need.
SLACK = 10
# The headroom of a tightened tolerance. A suggestion has less, but an audit sees only one input of each check.
HEADROOM = 2
_STEP = 1.1


def evidence_margin(entry: Entry, checks: Sequence[JudgedCheck]) -> float:
    """Returns the ratio of the worst error in the entry's evidence to the current error, and at least 1.

    Evidence far above the current error is out of date, and gives 1.
    """
    stats = [judged.check.stats for judged in checks if judged.check.stats]
    criterion = criterion_of(entry.tolerance)
    now = max((criterion.error(s) or 0 for s in stats), default=0)
    ratio: float = (entry.evidence or {}).get(criterion.evidence_key, 0) / now if now else 1
    plausible = 30 if all(s.total < FEW_ELEMENTS for s in stats) else 5
    return ratio if 1 < ratio <= plausible else 1


def tighter(tolerance: Tolerance, checks: Sequence[JudgedCheck], margin: float = 1) -> Tolerance | None:
    """Returns the tolerance scaled down, if every check would pass with a tenth of it, and otherwise None.

    `margin` is the factor by which the error may be larger on other inputs.
    """
    criterion = criterion_of(tolerance)
    share, threshold, max_share = 1e-30, 0.0, 1 / (SLACK * margin)
    for judged in checks:
        stats = judged.check.stats
        if not stats or not judged.passes or judged.fails or not criterion.passes(stats, scaled(tolerance, max_share)):
            return None
        required, noise_share = _min_shares(tolerance, stats, judged.check.dtype)
        share, threshold = max(share, required), max(threshold, noise_share)
        while not criterion.passes(stats, scaled(tolerance, share)):
            share *= _STEP
    share = max(share * margin, threshold)
    if share > _STEP / SLACK:
        return None
    return rounded(scaled(tolerance, share * HEADROOM))


def _min_shares(tolerance: Tolerance, stats: Stats, dtype: str | None) -> tuple[float, float]:
    """Returns a lower bound on the required tolerance, and the noise threshold, both as shares of `tolerance`.

    The threshold leaves room for one rounding even where the error is now zero.
    """
    criterion = criterion_of(tolerance)
    required = criterion.error(stats) or 0.0
    if criterion is RATIO_RULE:
        threshold, allowed = 1.0, tolerance.fields()[criterion.component]
    else:
        threshold = relative_noise_threshold(dtype, stats) * (stats.expected_max or 1) / HEADROOM
        allowed = criterion.allowed(stats, tolerance, stats.expected_max)
    return (required / allowed, threshold / allowed) if allowed else (1, 1)


def no_wider(new: Tolerance, old: Tolerance, stats: Stats | None) -> bool:
    """Returns whether `new` allows no more than `old` at any value that the check compares."""
    if not new.looser_than(old):
        return True
    if not stats or (criterion := criterion_of(new)) is RATIO_RULE:
        return False
    ends = (0.0, stats.expected_max)
    return all(criterion.allowed(stats, new, size) <= criterion.allowed(stats, old, size) for size in ends)
