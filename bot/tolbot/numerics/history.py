"""Statistics of a score's history: its mean and spread, and whether it has stepped or slid.

`benchmarks/scores.py` measures what these thresholds give.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist, fmean, linear_regression, median, quantiles, stdev
from typing import Literal, NamedTuple

from tolbot.model.scores import PastValue

MIN_HISTORY = 20
# A value within this many standard deviations of the mean is noise, and a new limit lies there. More would excuse over
# 1% of drops of six, and fewer would refuse over 5% of the misses of a limit at two.
NOISE_SIGMAS = 3.4
# A value this far out, such as that of a run in which the server was broken, says nothing of the noise.
_OUTLIER_SIGMAS = 4.2
# The t statistics from which a history has a step, a dip that is over, or a slope. Together, chance reaches them in
# under 1% of steady histories.
_STEP_T, _DIP_T, _SLOPE_T = 4.2, 5.0, 3.6
# The mean has slid if it is this many standard deviations from an earlier full history's.
SLIDE_SIGMAS = 1.0
_SHORTEST_LEVEL = 3
# Values lie at two levels if the variance between those is this many times that within them. Noise gives about two.
_GAP = 6.0
# Two values that differ by up to this share may be one answer apart, in a score that is nearly deterministic.
_ONE_ANSWER = 0.04


class Noise(NamedTuple):
    """The mean and the standard deviation of `size` values."""

    mean: float
    std: float
    size: int

    def sigmas(self, value: float) -> float:
        """Returns how many standard deviations the value is from the mean."""
        return _ratio(abs(value - self.mean), self.std)

    def share_beyond(self, distance: float) -> float:
        """Returns the share of new values that lie further than `distance` to one side, by Student's t."""
        t, freedom = distance / (self.std * math.sqrt(1 + 1 / self.size)), self.size - 1
        return NormalDist().cdf(-t * (1 - 1 / (4 * freedom)) / math.hypot(1, t / math.sqrt(2 * freedom)))

    def drop_caught(self, distance: float) -> float:
        """Returns the smallest change in the mean that takes 95% of values past a limit at this distance."""
        return distance + NormalDist().inv_cdf(0.95) * self.std


class Change(NamedTuple):
    """A move in a score's level, from `before` to `after`."""

    before: float
    after: float
    # For a step, the first commit at the new level. For a slide, the last at the old one.
    commit: str | None
    kind: Literal["step", "slide", "levels"]


def without_outliers(values: Sequence[PastValue]) -> list[PastValue]:
    """Returns the values without those that lie far from the rest, which may be up to a quarter."""
    centre = median(each.value for each in values)
    # Three normal values in four lie within 1.15 standard deviations.
    deviations = [abs(each.value - centre) for each in values]
    one_answer = min(filter(None, deviations), default=0.0) * 1.01
    reach = max(3 * quantiles(deviations, n=4)[2], one_answer * (one_answer <= _ONE_ANSWER * abs(centre)))
    core = [each.value for each in values if abs(each.value - centre) <= reach]
    mean, std = fmean(core), stdev(core)
    return [each for each in values if each.value == centre or abs(each.value - mean) <= _OUTLIER_SIGMAS * std]


def noise_of(values: Sequence[PastValue]) -> Noise:
    kept = [each.value for each in without_outliers(values)]
    return Noise(fmean(kept) if len(set(kept)) > 1 else kept[0], stdev(kept), len(kept))


def change_in(values: Sequence[PastValue]) -> Change | None:
    """Returns the step, slide or pair of levels that fits the values best, or None if they are steady."""
    # A step in the last few values looks like outliers, and an outlier can hide a step.
    for series in (values, without_outliers(values)):
        numbers = [each.value for each in series]
        found = [_step(series, numbers), _slope(series, numbers)]
        if significant := [pair for pair in found if pair]:
            return max(significant, key=lambda pair: pair[0])[1]
    return _dip(series, numbers) or _two_levels(numbers)


def _step(series: Sequence[PastValue], numbers: Sequence[float]) -> tuple[float, Change] | None:
    """Returns the likeliest step to a level that has held since, with its t statistic, if chance doesn't explain it."""
    levels = _Levels(numbers)
    t, start = max(((levels.t(start, len(numbers)), start) for start in levels.starts), default=(0.0, 0))
    if t < _STEP_T:
        return None
    before, after = fmean(numbers[:start]), fmean(numbers[start:])
    holds = sum(abs(number - after) < abs(number - before) for number in numbers[start:]) * 2 > len(numbers) - start
    return (t, Change(before, after, series[start].commit, "step")) if holds else None


def _dip(series: Sequence[PastValue], numbers: Sequence[float]) -> Change | None:
    """Returns the step into a stretch at another level, if there was one. It would pass for a wide spread."""
    levels = _Levels(numbers)
    stretches = ((start, end) for start in levels.starts for end in range(start + _SHORTEST_LEVEL, len(numbers)))
    t, start, end = max(((levels.t(*stretch), *stretch) for stretch in stretches), default=(0.0, 0, 0))
    if t < _DIP_T:
        return None
    return Change(fmean([*numbers[:start], *numbers[end:]]), fmean(numbers[start:end]), series[start].commit, "step")


def _two_levels(numbers: Sequence[float]) -> Change | None:
    """Returns the two levels that the values jump between, if they do. The gap would pass for a wide spread."""
    ordered = sorted(numbers)
    levels = _Levels(ordered)
    t, split = max((levels.t(split, len(ordered)), split) for split in range(1, len(ordered)))
    low, high = fmean(ordered[:split]), fmean(ordered[split:])
    is_one_answer = len(set(ordered)) <= 2 and high - low <= _ONE_ANSWER * abs(high)
    return Change(high, low, None, "levels") if t**2 >= _GAP * len(ordered) and not is_one_answer else None


def _slope(series: Sequence[PastValue], numbers: Sequence[float]) -> tuple[float, Change] | None:
    """Returns the straight line through the values, with its t statistic, if chance doesn't explain its slope."""
    count = len(numbers)
    slope, first = linear_regression(range(count), numbers)
    residual = sum((number - first - slope * index) ** 2 for index, number in enumerate(numbers))
    t = _ratio(abs(slope) * math.sqrt((count**3 - count) / 12), math.sqrt(residual / (count - 2)))
    is_a_slide = t >= _SLOPE_T and len(set(numbers)) > 1
    return (t, Change(first, first + slope * (count - 1), series[0].commit, "slide")) if is_a_slide else None


class _Levels:
    """Compares any stretch of values with the rest."""

    def __init__(self, numbers: Sequence[float]) -> None:
        centre = median(numbers)
        centred = [number - centre for number in numbers]
        self._count, self._sums = len(numbers), [0.0, *accumulate(centred)]
        self._squares = sum(number**2 for number in centred) - self._sums[-1] ** 2 / self._count
        self.starts = range(_SHORTEST_LEVEL, self._count)

    def t(self, start: int, end: int) -> float:
        """Returns the two-sample t statistic of the values from `start` up to `end`."""
        inside = end - start
        excess = self._sums[end] - self._sums[start] - self._sums[-1] * inside / self._count
        explained = excess**2 * self._count / (inside * (self._count - inside))
        return math.sqrt(_ratio(explained * (self._count - 2), max(self._squares - explained, 0.0)))


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf if numerator else 0.0
