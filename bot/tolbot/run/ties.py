"""Asks why a test's tokens, indices or codes differ."""

from collections.abc import Generator
from contextlib import suppress

from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.equalities import EQUALITY, is_untraced_equality
from tolbot.model.results import Failure, TestResult
from tolbot.protocol.replays import OperandHashes, Replay, ReplayError, ReplayRequest
from tolbot.protocol.verdict import Verdict
from tolbot.run.conclusion import conclude


def seek_ties(test: TestResult, names: list[str]) -> Generator[ReplayRequest, Replay, None]:
    """Diagnoses the exact checks whose values a ranking or a rounding chose. A search that fails changes nothing."""
    wanted = [check for check in test.checks if test.outcome == "failed" and _may_be_of_choices(check)]
    # Only the first failing call of an `==` is hashed, in a replay too.
    hashes: OperandHashes = {c.key: c.digests for c in wanted if c.digests and (c.comparator == EQUALITY)}
    request = ReplayRequest(test=test.id, names=names)
    with suppress(ReplayError):
        if len(hashes) < len(wanted):
            plain = yield request
            again = {check.key: check.digests for check in plain.result.checks}
            repeated = (c.key for c in wanted if c.digests in (again.get(c.key), *plain.child_hashes))
            hashes |= {key: plain.operand_hashes[key] for key in repeated if key in plain.operand_hashes}
        verdicts = (yield replace(request, shadow=hashes)).verdicts if hashes else {}
        for check in wanted:
            if (verdict := verdicts.get(check.key)) and _is_news(verdict, check):
                # Without the statistics, since "in the last tile" says nothing of a sequence.
                check.diagnosis = conclude(replace(check, stats=None), check.tolerance, verdict, None, 0.0)
                if check.discarded and test.failure:
                    check.discarded, test.failure = False, _stopped_by_a_check(test.failure)


def _may_be_of_choices(check: Check) -> bool:
    """Returns whether the check fails and is exact. One that doesn't repeat has a diagnosis already."""
    if check.passed or not (check.exact and check.digests) or (check.stats and check.stats.nonfinite):
        return False
    is_unsteady = check.diagnosis is not None and check.diagnosis.cause is not Cause.EXACT
    return (not check.discarded or is_untraced_equality(check)) and not (is_unsteady or check.exact.startswith("bool"))


def _is_news(verdict: Verdict, check: Check) -> bool:
    """Returns whether the verdict says more than `exact`, and than a compiler fallback that was found."""
    has_a_fallback = check.diagnosis is not None and verdict.cause is Cause.UNVERIFIED
    return verdict.of_choices and verdict.cause is not Cause.EXACT and not has_a_fallback


def _stopped_by_a_check(failure: Failure) -> Failure:
    """Returns the failure of a test that an `==` stopped. The rest of the test has not run."""
    return Failure(kind="check", message=failure.message, then=failure.around, around=failure.around)
