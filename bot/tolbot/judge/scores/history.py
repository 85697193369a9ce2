"""Carries each score's recent values from one run's results to the next."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from tolbot.model.checks import Check
from tolbot.model.results import Results, TestResult
from tolbot.model.scores import HISTORY_LENGTH, PastValue, Score, ScoreHistory
from tolbot.numerics.history import noise_of

# A test's id, the score's name, and its position among the test's scores of that name.
ScoreKey = tuple[str, str, int]
Histories = dict[ScoreKey, ScoreHistory]
# Sums of squares must stay finite.
_LARGEST = 1e100


def scores_in(test: TestResult) -> Iterator[tuple[Check, Score, ScoreKey]]:
    seen: Counter[str] = Counter()
    for check in test.checks:
        for score in check.scores:
            yield check, score, (test.id, score.name, seen[score.name])
            seen[score.name] += 1


def history_after(runs: Sequence[Results]) -> Histories:
    """Returns the history that one target's results carry, with their own values added."""
    return with_values_of(carried_by(runs), runs)


def carried_by(runs: Sequence[Results]) -> Histories:
    """Returns the history that the shards of one run carry, without the scores that have long had no value."""
    carried: Histories = {}
    for history in (history for results in runs for history in results.history):
        key = history.test, history.name, history.position
        if key not in carried or len(history.values) > len(carried[key].values):
            carried[key] = history
    usable = {key: replace(h, values=[v for v in h.values if _is_usable(v.value)]) for key, h in carried.items()}
    return {key: replace(h, missed=h.missed + 1) for key, h in usable.items() if h.missed < HISTORY_LENGTH}


def with_values_of(histories: Histories, runs: Iterable[Results]) -> Histories:
    """Returns the histories with the scores that these results measured at their ends."""
    histories = dict(histories)
    for results in runs:
        for _, score, key in (each for test in results.tests for each in scores_in(test)):
            if _is_usable(value := float(score.value)):
                history = histories.get(key) or ScoreHistory(test=key[0], name=key[1], position=key[2], values=[])
                histories[key] = _extended(history, PastValue(results.run.commit, value))
    return histories


def _extended(history: ScoreHistory, latest: PastValue) -> ScoreHistory:
    values, extremes = [*history.values, latest][-HISTORY_LENGTH:], history.extreme_means
    if len(values) == HISTORY_LENGTH:
        means = sorted([*(extremes or ()), PastValue(latest.commit, noise_of(values).mean)], key=lambda m: m.value)
        extremes = means[0], means[-1]
    return replace(history, values=values, extreme_means=extremes, missed=0)


def _is_usable(value: float) -> bool:
    return math.isfinite(value) and abs(value) < _LARGEST
