"""Recognises failures that the base has too. They don't block, unless they are much worse or of another kind."""

import re

from tolbot.judge.baseline.drift import ErrorGrowth, growth_from_base
from tolbot.judge.core.failures import JudgedFinding, cause_of, error_outside_checks
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.model.causes import Cause
from tolbot.model.equalities import EQUALITY

_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception|Warning)\b")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


def mark_inherited(found: JudgedFinding, base: JudgedTest, before: JudgedCheck | None) -> None:
    """Sets the finding's `on_base` if the base fails in the same way, or adds to its message how the base differs."""
    finding = found.finding
    if finding.cause is Cause.MISSING:
        return
    if found.check is None:
        same = _same_error(found.test, base) if finding.cause is Cause.ERROR else bool(base.test.unrepeatable)
        finding.on_base = same
    elif before and before.fails:
        if not _same_kind(cause_of(found.check).cause, was := cause_of(before).cause):
            finding.message += f" It fails on the base too, but there the cause is {was}."
        elif worse := _growth(found.check, before) or _more_mismatches(found.check, before):
            finding.message += f" It fails on the base too, but {worse}."
        else:
            finding.on_base = True
    elif finding.cause is Cause.TIE and found.check.check.comparator == EQUALITY:
        # A base that wasn't diagnosed, or was by an earlier release, has an ordinary error for a failing `==`.
        finding.on_base = bool(error_outside_checks(base)) and _signature(found.test)[1] == _signature(base)[1]


def _growth(judged: JudgedCheck, before: JudgedCheck) -> ErrorGrowth | None:
    """Describes a growth in the error. Differences between token ids have no size."""
    diagnosis = judged.check.diagnosis
    return None if diagnosis and diagnosis.of_choices else growth_from_base(judged, before)


def _same_kind(now: Cause, was: Cause) -> bool:
    """Returns whether two causes count as the same failure. An undiagnosed one cannot show that the kind changed."""
    undiagnosed = Cause.UNVERIFIED in (now, was) and now.traits.diagnosed and was.traits.diagnosed
    if now is Cause.TIE and (was in (Cause.EXACT, Cause.UNVERIFIED) or was.is_rounding):
        return True  # That is what a tie is called without diagnosis, or by an earlier release.
    return now is was or (now.is_rounding and was.is_rounding) or undiagnosed


def _more_mismatches(judged: JudgedCheck, before: JudgedCheck) -> str | None:
    """Describes a large growth in the number of mismatched elements, or returns None.

    Counts near the tolerance are noisy, so a failure is worse only if it affects much more of the tensor.
    """
    now, then = judged.check.stats, before.check.stats
    if not now or not then or not now.total or not then.total or judged.tolerance != before.tolerance:
        return None
    share, was = now.mismatched / now.total, then.mismatched / then.total
    if share > 3 * was and share > was + 0.1 and now.mismatched > then.mismatched + 3:
        return f"the mismatched elements grew from {then.mismatched:,} to {now.mismatched:,}"
    return None


def _same_error(judged: JudgedTest, base: JudgedTest) -> bool:
    return error_outside_checks(base) is not None and _signature(judged) == _signature(base)


def _signature(judged: JudgedTest) -> tuple[str | None, str]:
    """Returns the kind of failure and the exception's type, since messages hold addresses and numbers that vary."""
    failure = judged.test.failure
    message = (error_outside_checks(judged) or (failure and failure.message) or "")[:2000]
    exception = _EXCEPTION.search(message)
    return failure.kind if failure else None, exception[0] if exception else _NUMBER.sub("", message.partition("\n")[0])
