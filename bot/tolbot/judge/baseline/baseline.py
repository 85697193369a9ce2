"""Pairs each check with its counterpart on the base, and finds what the base had that is gone."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from tolbot.judge.baseline.greedy_match import match_greedily
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.model.causes import Cause
from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult

# From the surest likeness to the weakest. What is left at the end pairs in order, so a rename hides nothing.
_LIKENESS: tuple[Callable[[Check], Hashable], ...] = (
    lambda check: check.key,
    lambda check: check.name,
    lambda check: check.former or check.name,
    lambda check: (check.dtype, check.tolerance, check.stats and check.stats.shape),
    lambda check: (check.dtype, check.stats and check.stats.shape),
    lambda check: None,
)


def pair(head: Sequence[Check], base: Sequence[Check]) -> dict[int, int]:
    """The index in `base` for each index in `head` that has a counterpart."""
    if [(check.key, check.discarded) for check in head] == [(check.key, False) for check in base]:
        return {index: index for index in range(len(head))}
    new, old = ({i: check for i, check in enumerate(checks) if not check.discarded} for checks in (head, base))
    pairs = match_greedily(new, old, _LIKENESS)
    # A loop is one check until its tolerances differ. Iterations that split off answer to the check that they left.
    if shrunk := [j for i, j in pairs.items() if head[i].calls < base[j].calls]:
        tightest = min(shrunk, key=lambda j: (base[j].tolerance.atol, base[j].tolerance.rtol))
        pairs |= {i: tightest for i, check in enumerate(head) if i not in pairs and not check.discarded}
    return pairs


def base_tolerances(test: TestResult, base: TestResult) -> dict[CheckKey, Tolerance]:
    """For each check of `test` that has a counterpart in `base`, the tolerance that was in force there."""
    pairs = ((test.checks[i], base.checks[j]) for i, j in pair(test.checks, base.checks).items())
    return {check.key: old.tolerance for check, old in pairs if not is_read_anew(check, old)}


def is_read_anew(check: Check, old: Check) -> bool:
    """Whether it is a bound of `atol + rtol * size` whose `rtol` an earlier release stored as a multiplier."""
    return bool(check.bound and old.bound and check.tolerance.rtol) and old.tolerance.multiplier == check.tolerance.rtol


def counterparts(judged: JudgedTest, base: JudgedTest | None) -> list[tuple[JudgedCheck, JudgedCheck | None]]:
    pairs = pair(judged.test.checks, base.test.checks) if base else {}
    return [(one, base.checks[pairs[i]] if base and i in pairs else None) for i, one in enumerate(judged.checks)]


def lost_checks(
    judged: JudgedTest, base: JudgedTest, pairs: Sequence[tuple[JudgedCheck, JudgedCheck | None]]
) -> Iterator[Finding]:
    if judged.test.outcome == "skipped" and _ran(base):
        finding = judged.finding(Reason.DROPPED, "The test ran on the base, and is now skipped or expected to fail.")
        finding.dropped = True
        yield finding
    elif judged.ran_to_end:
        kept = {id(before) for one, before in pairs if one.asserted}
        grown = [(one, before) for one, before in pairs if before and one.check.calls > before.check.calls]
        for before in base.checks:
            if before.asserted and id(before) not in kept and not _absorbed(before, grown):
                finding = before.finding(Cause.MISSING, "The base asserts this check, and this change no longer does.")
                yield Finding(
                    **{name: getattr(finding, name) for name in _IDENTITY},
                    line=judged.test.line,
                    dropped=True,
                    reasons=[Reason.DROPPED],
                )


def lost_test(base: JudgedTest) -> Finding | None:
    if not _ran(base):
        return None
    finding = base.finding(Reason.DROPPED, "The test ran on the base, and is now removed, renamed or deselected.")
    finding.line, finding.metrics, finding.dropped = None, [], True
    return finding


_IDENTITY = ("id", "test", "check", "target", "cause", "message", "dtype")


def _absorbed(lost: JudgedCheck, grown: Sequence[tuple[JudgedCheck, JudgedCheck]]) -> bool:
    """Whether these iterations of a loop have joined the others, under a tolerance that is no looser."""
    return any(
        (before.check.file, before.check.line) == (lost.check.file, lost.check.line)
        and one.asserted
        and one.check.calls >= before.check.calls + lost.check.calls
        and not one.tolerance.looser_than(lost.tolerance)
        for one, before in grown
    )


def _ran(base: JudgedTest) -> bool:
    failure = base.test.failure
    return base.test.outcome in ("passed", "failed") and not (failure and failure.kind == "collection")
