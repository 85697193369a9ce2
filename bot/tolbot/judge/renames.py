"""A test that is gone and a new one like it. Renaming a test, or a parameter, must not hide a wider tolerance."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence

from tolbot.judge.baseline import counterparts
from tolbot.judge.failures import Found
from tolbot.judge.judged import JudgedTest
from tolbot.judge.loosening import loosened
from tolbot.model.setting_values import Settings


def _checks(judged: JudgedTest) -> Hashable:
    return tuple((*check.key, check.stats and check.stats.shape) for check in judged.test.checks)


# Moved to another file or class; the same function with other parameter ids; another name in the same file.
_LIKENESS: tuple[Callable[[JudgedTest], Hashable], ...] = (
    lambda judged: (judged.test.id.rpartition("::")[2], _checks(judged)),
    lambda judged: (judged.test.id.partition("[")[0], _checks(judged)),
    lambda judged: (judged.test.id.partition("::")[0], _checks(judged)),
)


def loosened_by_renaming(new: Sequence[JudgedTest], gone: Sequence[JudgedTest], settings: Settings) -> Iterator[Found]:
    for judged, base in _pairs(new, gone):
        for one, before in counterparts(judged, base):
            if before and (finding := loosened(one, before, None, settings)):
                finding.message += f" On the base the test seems to be `{base.test.id}`."
                yield Found(finding, judged, one)


def _pairs(new: Sequence[JudgedTest], gone: Sequence[JudgedTest]) -> Iterator[tuple[JudgedTest, JudgedTest]]:
    paired: set[int] = set()
    for likeness in _LIKENESS if gone else ():
        free: dict[Hashable, deque[JudgedTest]] = defaultdict(deque)
        for base in gone:
            if id(base) not in paired:
                free[base.key[0], likeness(base)].append(base)
        for judged in new:
            if id(judged) not in paired and (alike := free.get((judged.key[0], likeness(judged)))):
                base = alike.popleft()
                paired |= {id(judged), id(base)}
                yield judged, base
