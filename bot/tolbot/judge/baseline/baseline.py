"""Pairs each check with its counterpart on the base, and finds what the base had that is gone."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from tolbot.judge.core.greedy_match import match_greedily
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.model.causes import Cause
from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.equalities import EQUALITY
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.model.scores import SCORE

# From the surest match to the weakest. Checks that are left at the end pair in order, so a rename hides nothing.
_MATCH_KEYS: tuple[Callable[[Check], Hashable], ...] = (
    lambda check: check.key,
    lambda check: check.name,
    lambda check: check.former or check.name,
    lambda check: (check.dtype, check.tolerance, check.stats and check.stats.shape),
    lambda check: (check.dtype, check.stats and check.stats.shape),
    lambda check: None,
)


def pair_checks(head: Sequence[Check], base: Sequence[Check]) -> dict[int, int]:
    """Maps the index of each check in `head` that has a counterpart to that counterpart's index in `base`."""
    if [(check.key, check.discarded) for check in head] == [(check.key, False) for check in base]:
        return {index: index for index in range(len(head))}
    new, old = ({i: check for i, check in enumerate(checks) if not check.discarded} for checks in (head, base))
    pairs = match_greedily(new, old, map(_within_its_kind, _MATCH_KEYS))
    # A loop is one check until its tolerances differ. Iterations that split off pair with the check that they left.
    if shrunk := [j for i, j in pairs.items() if head[i].calls < base[j].calls and not _kind(base[j])]:
        tightest = min(shrunk, key=lambda j: (base[j].tolerance.atol, base[j].tolerance.rtol))
        pairs |= {
            i: tightest for i, check in enumerate(head) if i not in pairs and not (check.discarded or _kind(check))
        }
    return pairs


def _within_its_kind(key: Callable[[Check], Hashable]) -> Callable[[Check], Hashable]:
    """Returns a key under which an `==` or a score's limit pairs only with another. Neither has a tolerance."""
    return lambda check: (_kind(check), key(check))


def _kind(check: Check) -> str | None:
    return check.comparator if check.comparator in (EQUALITY, SCORE) else None


def base_tolerances(test: TestResult, base: TestResult) -> dict[CheckKey, Tolerance]:
    """Returns the tolerance that was in force on the base for each check of `test` that has a counterpart there."""
    pairs = ((test.checks[i], base.checks[j]) for i, j in pair_checks(test.checks, base.checks).items())
    return {check.key: old.tolerance for check, old in pairs if not has_reinterpreted_rtol(check, old)}


def has_reinterpreted_rtol(check: Check, old: Check) -> bool:
    """Returns whether this is an `atol + rtol * size` bound whose `rtol` an earlier release stored as a multiplier."""
    return bool(check.bound and old.bound and check.tolerance.rtol) and old.tolerance.multiplier == check.tolerance.rtol


def counterparts(judged_test: JudgedTest, base: JudgedTest | None) -> list[tuple[JudgedCheck, JudgedCheck | None]]:
    """Pairs each check of the test with its counterpart on the base, or with None."""
    pairs = pair_checks(judged_test.test.checks, base.test.checks) if base else {}
    return [
        (judged, base.checks[pairs[i]] if base and i in pairs else None) for i, judged in enumerate(judged_test.checks)
    ]


def lost_checks(
    judged_test: JudgedTest, base: JudgedTest, pairs: Sequence[tuple[JudgedCheck, JudgedCheck | None]]
) -> Iterator[Finding]:
    """Yields a finding for each check that only the base asserts, or one for the test if it is now skipped."""
    if judged_test.test.outcome == "skipped" and _ran(base):
        finding = judged_test.finding(
            Reason.DROPPED, "The test ran on the base, and is now skipped or expected to fail."
        )
        finding.dropped = True
        yield finding
    elif judged_test.ran_to_end:
        kept = {id(before) for judged, before in pairs if judged.asserted}
        grown = [(judged, before) for judged, before in pairs if before and judged.check.calls > before.check.calls]
        for before in base.checks:
            is_kept = id(before) in kept or before.check.comparator == EQUALITY or _absorbed(before, grown)
            if before.asserted and not is_kept:
                finding = before.finding(Cause.MISSING, "The base asserts this check, and this change no longer does.")
                yield Finding(
                    **{name: getattr(finding, name) for name in _IDENTIFYING_FIELDS},
                    line=judged_test.test.line,
                    dropped=True,
                    reasons=[Reason.DROPPED],
                )


def lost_test(base: JudgedTest) -> Finding | None:
    """Returns the finding for a test that is gone, or None if it didn't run on the base either."""
    if not _ran(base):
        return None
    finding = base.finding(Reason.DROPPED, "The test ran on the base, and is now removed, renamed or deselected.")
    finding.line, finding.metrics, finding.dropped = None, [], True
    return finding


_IDENTIFYING_FIELDS = ("id", "test", "check", "target", "cause", "message", "dtype")


def _absorbed(lost: JudgedCheck, grown: Sequence[tuple[JudgedCheck, JudgedCheck]]) -> bool:
    """Returns whether a lost check's loop iterations now belong to another check, whose tolerance is no looser."""
    return any(
        (before.check.file, before.check.line) == (lost.check.file, lost.check.line)
        and judged.asserted
        and judged.check.calls >= before.check.calls + lost.check.calls
        and not judged.tolerance.looser_than(lost.tolerance)
        for judged, before in grown
    )


def _ran(base: JudgedTest) -> bool:
    failure = base.test.failure
    return base.test.outcome in ("passed", "failed") and not (failure and failure.kind == "collection")
