"""Matches tests with those of the base where ids don't suffice, so that a new name cannot hide a wider tolerance."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence

from tolbot.judge.baseline.baseline import counterparts
from tolbot.judge.baseline.loosening import loosenings_of
from tolbot.judge.core.failures import JudgedFinding
from tolbot.judge.core.greedy_match import match_greedily
from tolbot.judge.core.outcomes import JudgedTest
from tolbot.judge.scores.findings import ScoreJudge
from tolbot.model.causes import Cause
from tolbot.model.node_id import NodeId
from tolbot.model.results import TestResult
from tolbot.model.setting_values import Settings

MatchedTests = tuple[JudgedTest, JudgedTest]
MatchKey = Callable[[JudgedTest], Hashable]


def parameter_key(test: TestResult) -> Hashable:
    """Returns a key that is equal for the same parameter values, at whatever position they are listed."""
    ids = NodeId(test.id).parameters[1:]
    if test.parameters is None:
        return ids
    names = "|".join(re.findall(r"(?:^|, )(\w+)=", test.parameters))
    return re.sub(rf"(?<![^-])({names})\d+(?![^-\]])", r"\1", ids), test.parameters


def match_by_id(tests: Sequence[JudgedTest], base: Sequence[JudgedTest]) -> dict[tuple[str, str], JudgedTest]:
    """Maps each test's key to the base's test of the same id.

    If the same parameters had another position on the base, it maps to the test at that position.
    """
    by_key = {judged.key: judged for judged in base}
    now = {judged.key: judged.test.parameters for judged in tests if judged.test.parameters}
    if not now:
        return by_key
    shifted = [
        t for t in tests if t.key in now and (t.key not in by_key or by_key[t.key].test.parameters != now[t.key])
    ]
    unmatched = [t for t in base if t.test.parameters and now.get(t.key) != t.test.parameters]
    same = _pairs(shifted, unmatched, [lambda judged: (NodeId(judged.test.id).function, parameter_key(judged.test))])
    return by_key | {judged.key: before for judged, before in same}


def match_renamed(
    new: Sequence[JudgedTest], gone: Sequence[JudgedTest], stayed: Sequence[JudgedTest]
) -> Iterator[MatchedTests]:
    """Pairs new tests with tests of the same target that are gone, from the surest match to the weakest.

    `stayed` shows which files both the change and the base have.
    """
    kept = {_file(judged) for judged in stayed} | ({*map(_file, new)} & {*map(_file, gone)})

    def name(judged: JudgedTest) -> Hashable:
        return NodeId(judged.test.id).function_name, parameter_key(judged.test)

    def place(judged: JudgedTest) -> Hashable:
        """Returns the file and parameters. Files that only the change or only the base has all count as one."""
        return _file(judged) if _file(judged) in kept else None, parameter_key(judged.test)

    return _pairs(
        new,
        gone,
        [
            lambda judged: (name(judged), _check_signature(judged)),
            lambda judged: (judged.test.id.rpartition("::")[2], _check_signature(judged)),
            lambda judged: (name(judged), _nameless_signature(judged)),
            lambda judged: (place(judged), _check_signature(judged)) if judged.checks else id(judged),
            lambda judged: (NodeId(judged.test.id).function, _check_signature(judged)),
            lambda judged: (_file(judged), _check_signature(judged)),
        ],
    )


def loosened_by_renaming(
    new: Sequence[JudgedTest],
    gone: Sequence[JudgedTest],
    stayed: Sequence[JudgedTest],
    settings: Settings,
    scores: ScoreJudge,
) -> Iterator[JudgedFinding]:
    """Yields the loosenings in each new test, compared with the test that it seems to have been on the base."""
    for judged_test, base in match_renamed(new, gone, stayed):
        found = [item for item in scores.findings(judged_test, base) if item.finding.cause is Cause.LOOSENED]
        for judged, before in counterparts(judged_test, base):
            found += [JudgedFinding(f, judged_test, judged) for f in loosenings_of(judged, before, None, settings)]
        for item in found:
            item.finding.message += f" On the base the test seems to be `{base.test.id}`."
            yield item


def only_moved(new: Sequence[JudgedTest], gone: Sequence[JudgedTest]) -> set[tuple[str, str]]:
    """Returns the keys of the base's tests that are now in another file, with the same name and the same checks."""

    def whole(judged: JudgedTest) -> Hashable:
        asserted = tuple((check.calls, check.discarded) for check in judged.test.checks)
        return NodeId(judged.test.id).in_file, judged.test.parameters, _check_signature(judged), asserted

    return {base.key for _, base in _pairs([judged for judged in new if judged.ran_to_end], gone, [whole])}


def _file(judged: JudgedTest) -> str:
    return NodeId(judged.test.id).file


def _check_signature(judged: JudgedTest) -> Hashable:
    return tuple((*check.key, check.stats and check.stats.shape) for check in judged.test.checks)


def _nameless_signature(judged: JudgedTest) -> Hashable:
    return tuple(
        (*check.key[1:], check.code_tolerance, check.stats and check.stats.shape) for check in judged.test.checks
    )


def _pairs(new: Sequence[JudgedTest], gone: Sequence[JudgedTest], keys: Sequence[MatchKey]) -> Iterator[MatchedTests]:
    def on_one_target(key: MatchKey) -> MatchKey:
        return lambda judged: (judged.key[0], key(judged))

    pairs = match_greedily(dict(enumerate(new)), dict(enumerate(gone)), map(on_one_target, keys))
    return ((new[i], gone[j]) for i, j in pairs.items())
