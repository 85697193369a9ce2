"""Carries each score's recent values from one run's results to the next."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from tolbot.judge.core.greedy_match import match_greedily
from tolbot.model.checks import Check
from tolbot.model.entries import Tolerance
from tolbot.model.results import Results
from tolbot.model.scores import HISTORY_LENGTH, Limits, PastValue, Score, ScoreHistory
from tolbot.numerics.history import noise_of

# By the test's id.
Histories = dict[str, list[ScoreHistory]]
# Sums of squares must stay finite.
_LARGEST = 1e100
# These comparators allow the larger of their two tolerances, and not the sum.
_TAKE_THE_LARGER = "approx", "math.isclose"


class Named(Protocol):
    """What tells the scores of one test apart."""

    @property
    def name(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def limits(self) -> Limits: ...


def paired(new: Mapping[int, Named], old: Mapping[int, Named], *, or_in_order: bool = False) -> dict[int, int]:
    """Returns the index in `old` of each score in `new` that is there too, trying the surest match first."""
    keys: list[Callable[[Named], Hashable]] = [
        lambda score: (score.name, score.label, score.limits),
        lambda score: (score.name, score.label, score.limits.sides),
        lambda score: (score.name, score.label),
        lambda score: score.limits.sides,
    ]
    return match_greedily(new, old, keys if or_in_order else keys[:-1])


def limits_of(score: Score, check: Check, tolerance: Tolerance) -> Limits:
    if score.side != "around":
        return Limits(score.limit, None) if score.side == "at-least" else Limits(None, score.limit)
    parts = tolerance.atol, tolerance.rtol * abs(score.limit)
    allowed = max(parts) if check.comparator in _TAKE_THE_LARGER and tolerance == check.code_tolerance else sum(parts)
    return Limits(score.limit - allowed, score.limit + allowed)


def history_after(runs: Sequence[Results]) -> Histories:
    """Returns the history that one target's results carry, with their own values added."""
    return with_values_of(carried_by(runs), [run for index, run in enumerate(runs) if run not in runs[:index]])


def carried_by(runs: Sequence[Results]) -> Histories:
    """Returns the history that the shards of one run carry, without the scores that have long had no value."""
    longest = max((run.history for run in runs), key=lambda each: sum(len(h.values) for h in each), default=[])
    carried: Histories = {}
    for history in longest:
        if history.missed < HISTORY_LENGTH:
            usable = [past for past in history.values if _is_usable(past.value)]
            carried.setdefault(history.test, []).append(replace(history, values=usable, missed=history.missed + 1))
    return carried


def with_values_of(histories: Histories, runs: Iterable[Results]) -> Histories:
    """Returns the histories with the scores that these results measured at their ends."""
    histories = dict(histories)
    for commit, test in ((results.run.commit, test) for results in runs for test in results.tests):
        scores = [(check, score) for check in test.checks for score in check.scores]
        if not scores:
            continue
        latest = [
            ScoreHistory(test=test.id, name=s.name, label=s.label, limits=limits_of(s, c, c.tolerance), values=[])
            for c, s in scores
        ]
        earlier = dict(enumerate(histories.get(test.id, ())))
        pairs = paired(dict(enumerate(latest)), earlier)
        for index, (_, score) in enumerate(scores):
            if index in pairs:
                latest[index] = replace(earlier.pop(pairs[index]), limits=latest[index].limits, missed=0)
            if _is_usable(value := float(score.value)):
                latest[index] = _extended(latest[index], PastValue(commit, value))
        histories[test.id] = [*latest, *earlier.values()]
    return histories


def listed(histories: Histories) -> list[ScoreHistory]:
    return [history for of_test in histories.values() for history in of_test]


def _extended(history: ScoreHistory, latest: PastValue) -> ScoreHistory:
    values, extremes = [*history.values, latest][-HISTORY_LENGTH:], history.extreme_means
    if len(values) == HISTORY_LENGTH:
        means = sorted([*(extremes or ()), PastValue(latest.commit, noise_of(values).mean)], key=lambda m: m.value)
        extremes = means[0], means[-1]
    return replace(history, values=values, extreme_means=extremes)


def _is_usable(value: float) -> bool:
    return math.isfinite(value) and abs(value) < _LARGEST
