"""How much of a tolerance some checks need."""

from collections.abc import Sequence

from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import RATIO_RULE, criterion_of
from tolbot.numerics.noise import noise
from tolbot.numerics.sizing import rounded, scaled
from tolbot.numerics.thresholds import FEW_ELEMENTS

SLACK = 10
# More than a suggestion has, since an audit sees one input of each check.
HEADROOM = 2
_STEP = 1.1


def margin(entry: Entry, checks: Sequence[JudgedCheck]) -> float:
    """How much worse the worst input in the entry's evidence was. Evidence far above today's error is out of date."""
    stats = [one.check.stats for one in checks if one.check.stats]
    criterion = criterion_of(entry.tolerance)
    now = max((criterion.error(s) or 0 for s in stats), default=0)
    ratio: float = (entry.evidence or {}).get(criterion.figure, 0) / now if now else 1
    plausible = 30 if all(s.total < FEW_ELEMENTS for s in stats) else 5
    return ratio if 1 < ratio <= plausible else 1


def tighter(tolerance: Tolerance, checks: Sequence[JudgedCheck], margin: float = 1) -> Tolerance | None:
    """The tolerance scaled down, if every check would pass with a tenth of it."""
    criterion = criterion_of(tolerance)
    share, floor, most = 1e-30, 0.0, 1 / (SLACK * margin)
    for one in checks:
        stats = one.check.stats
        if not stats or not one.passes or one.fails or not criterion.passes(stats, scaled(tolerance, most)):
            return None
        need, least = _least_shares(tolerance, stats, one.check.dtype)
        share, floor = max(share, need), max(floor, least)
        while not criterion.passes(stats, scaled(tolerance, share)):
            share *= _STEP
    share = max(share * margin, floor)
    if share > _STEP / SLACK:
        return None
    return rounded(scaled(tolerance, share * HEADROOM))


def _least_shares(tolerance: Tolerance, stats: Stats, dtype: str | None) -> tuple[float, float]:
    """A lower bound on the need, and a floor: an error that is zero today still leaves room for one rounding."""
    criterion = criterion_of(tolerance)
    need = criterion.error(stats) or 0.0
    if criterion is RATIO_RULE:
        floor, allowed = 1.0, tolerance.fields()[criterion.component]
    else:
        floor = noise(dtype, stats) * (stats.expected_max or 1) / HEADROOM
        allowed = criterion.allowed(stats, tolerance, stats.expected_max)
    return (need / allowed, floor / allowed) if allowed else (1, 1)


def no_wider(new: Tolerance, old: Tolerance, stats: Stats | None) -> bool:
    """Whether `new` allows no more than `old` at any value that the check compares."""
    if not new.looser_than(old):
        return True
    if not stats or (criterion := criterion_of(new)) is RATIO_RULE:
        return False
    ends = (0.0, stats.expected_max)
    return all(criterion.allowed(stats, new, size) <= criterion.allowed(stats, old, size) for size in ends)
