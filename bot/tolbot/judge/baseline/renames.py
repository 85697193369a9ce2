"""Which test of the base a test stands for, where its id doesn't tell. A new name must not hide a wider tolerance."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence

from tolbot.judge.baseline.baseline import counterparts
from tolbot.judge.baseline.greedy_match import match_greedily
from tolbot.judge.baseline.loosening import loosened
from tolbot.judge.core.failures import Found
from tolbot.judge.core.outcomes import JudgedTest
from tolbot.model.node_id import NodeId
from tolbot.model.results import TestResult
from tolbot.model.setting_values import Settings

Pair = tuple[JudgedTest, JudgedTest]
Likeness = Callable[[JudgedTest], Hashable]


def parameters(test: TestResult) -> Hashable:
    """Equal for the same values, at whatever position they are listed."""
    ids = NodeId(test.id).parameters[1:]
    if test.parameters is None:
        return ids
    names = "|".join(re.findall(r"(?:^|, )(\w+)=", test.parameters))
    return re.sub(rf"(?<![^-])({names})\d+(?![^-\]])", r"\1", ids), test.parameters


def namesakes(tests: Sequence[JudgedTest], base: Sequence[JudgedTest]) -> dict[tuple[str, str], JudgedTest]:
    """The base's test of the same id, unless the same parameters had another position there."""
    found = {judged.key: judged for judged in base}
    now = {judged.key: judged.test.parameters for judged in tests if judged.test.parameters}
    if not now:
        return found
    shifted = [t for t in tests if t.key in now and (t.key not in found or found[t.key].test.parameters != now[t.key])]
    free = [t for t in base if t.test.parameters and now.get(t.key) != t.test.parameters]
    same = _pairs(shifted, free, [lambda judged: (NodeId(judged.test.id).function, parameters(judged.test))])
    return found | {judged.key: before for judged, before in same}


def renamed(new: Sequence[JudgedTest], gone: Sequence[JudgedTest], stayed: Sequence[JudgedTest]) -> Iterator[Pair]:
    """Pairs of one target, from the surest likeness to the weakest. `stayed` shows which files are on both sides."""
    kept = {_file(judged) for judged in stayed} | ({*map(_file, new)} & {*map(_file, gone)})

    def name(judged: JudgedTest) -> Hashable:
        return NodeId(judged.test.id).function_name, parameters(judged.test)

    def place(judged: JudgedTest) -> Hashable:
        """A file that only one side has may be any such file of the other."""
        return _file(judged) if _file(judged) in kept else None, parameters(judged.test)

    return _pairs(
        new,
        gone,
        [
            lambda judged: (name(judged), _checks(judged)),
            lambda judged: (judged.test.id.rpartition("::")[2], _checks(judged)),
            lambda judged: (name(judged), _unnamed_checks(judged)),
            lambda judged: (place(judged), _checks(judged)) if judged.checks else id(judged),
            lambda judged: (NodeId(judged.test.id).function, _checks(judged)),
            lambda judged: (_file(judged), _checks(judged)),
        ],
    )


def loosened_by_renaming(
    new: Sequence[JudgedTest], gone: Sequence[JudgedTest], stayed: Sequence[JudgedTest], settings: Settings
) -> Iterator[Found]:
    for judged, base in renamed(new, gone, stayed):
        for one, before in counterparts(judged, base):
            if before and (finding := loosened(one, before, None, settings)):
                finding.message += f" On the base the test seems to be `{base.test.id}`."
                yield Found(finding, judged, one)


def only_moved(new: Sequence[JudgedTest], gone: Sequence[JudgedTest]) -> set[tuple[str, str]]:
    """The keys of the tests that now stand in another file, under the same name and with the same checks."""

    def whole(judged: JudgedTest) -> Hashable:
        asserted = tuple((check.calls, check.discarded) for check in judged.test.checks)
        return NodeId(judged.test.id).in_file, judged.test.parameters, _checks(judged), asserted

    return {base.key for _, base in _pairs([judged for judged in new if judged.ran_to_end], gone, [whole])}


def _file(judged: JudgedTest) -> str:
    return NodeId(judged.test.id).file


def _checks(judged: JudgedTest) -> Hashable:
    return tuple((*check.key, check.stats and check.stats.shape) for check in judged.test.checks)


def _unnamed_checks(judged: JudgedTest) -> Hashable:
    return tuple((*check.key[1:], check.code, check.stats and check.stats.shape) for check in judged.test.checks)


def _pairs(new: Sequence[JudgedTest], gone: Sequence[JudgedTest], likenesses: Sequence[Likeness]) -> Iterator[Pair]:
    def on_one_target(likeness: Likeness) -> Likeness:
        return lambda judged: (judged.key[0], likeness(judged))

    pairs = match_greedily(dict(enumerate(new)), dict(enumerate(gone)), map(on_one_target, likenesses))
    return ((new[i], gone[j]) for i, j in pairs.items())
