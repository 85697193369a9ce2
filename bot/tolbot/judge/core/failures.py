"""The findings of one test, taken alone: what failed, and why."""

import re
from typing import NamedTuple

from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult

_FIGURE = re.compile(r"0x[0-9a-f]+|\d+")
_RERUN = "Run it again with `tolbot run`."


class Found(NamedTuple):
    """A finding beside what it is about."""

    finding: Finding
    test: JudgedTest
    check: JudgedCheck | None = None
    # It makes the test fail, so no entry can waive it.
    fatal: bool = False


class Why(NamedTuple):
    cause: Cause
    reasons: list[Reason]
    message: str

    @classmethod
    def of(cls, reason: Reason, message: str) -> "Why":
        return cls(reason.cause, [reason], message)


def failures(judged: JudgedTest) -> list[Found]:
    test = judged.test
    found = [Found(_failing(one), judged, one, fatal=True) for one in judged.checks if one.fails]
    for one in judged.checks:
        if one.passes is None and one.asserted and not one.fails:
            message = f"It ran with {one.check.tolerance}; its figures can't tell whether {one.tolerance} passes."
            found.append(
                Found(
                    one.finding(Cause.MISSING, f"{message} {_RERUN}", reasons=[Reason.NEEDS_RERUN]),
                    judged,
                    one,
                    fatal=True,
                )
            )
    if test.outcome == "missing":
        found.append(
            Found(judged.finding(Reason.INCOMPLETE_RUN, f"The test was collected but never ran. {_RERUN}"), judged)
        )
    elif error := error_of(judged):
        error += f"\nRaised at {test.failure.raised_at}." if test.failure and test.failure.raised_at else ""
        found.append(Found(judged.finding(Reason.TEST_ERROR, error), judged, fatal=True))
    elif not found and test.outcome == "failed" and not judged.ran_to_end:
        message = f"The check that stopped this test passes now, but the rest of the test has not run. {_RERUN}"
        found.append(Found(judged.finding(Reason.NEEDS_RERUN, message), judged, fatal=True))
    if test.unrepeatable and test.outcome != "skipped":
        said = any(item.finding.cause is Cause.NONDETERMINISTIC for item in found)
        found += [] if said else [Found(judged.finding(Reason.UNREPEATABLE, _unrepeatable(test)), judged)]
    return found


def error_of(judged: JudgedTest) -> str | None:
    """How the test failed, apart from its checks."""
    failure = judged.test.failure
    if judged.test.outcome != "failed":
        return None
    if failure and judged.stopped_by_check:
        return failure.then and f"Past its failing checks, the test stops with: {failure.then}"
    return (failure and failure.message) or "The test failed, and the run did not record how."


def has_new_error_around(judged: JudgedTest, base: JudgedTest) -> bool:
    """Whether set-up or teardown fails in a way that it doesn't on the base, however else the test fails on both."""
    now, then = (_FIGURE.sub("", _around(one).partition("\n")[0]) for one in (judged, base))
    return bool(now and base.results.collection) and now.split(": ")[:2] != then.split(": ")[:2]


def _around(judged: JudgedTest) -> str:
    return (judged.test.failure and judged.test.failure.around) or ""


def cause_of(one: JudgedCheck) -> Why:
    """Why a check fails, or would fail a tighter tolerance."""
    check, stats = one.check, one.check.stats
    if stats and stats.nonfinite:
        kind = "infinity" if stats.nonfinite_kind == "inf" else "NaN"
        return Why.of(Reason.NONFINITE, f"One side has {kind} in {stats.nonfinite:,} of {stats.total:,} elements.")
    if check.exact:
        return Why.of(Reason.EXACT, f"This is not a matter of tolerance: {sentence(check.exact)}")
    if one.test.unrepeatable:
        return Why.of(Reason.UNREPEATABLE, _unrepeatable(one.test))
    if diagnosis := check.diagnosis:
        return Why(diagnosis.conclusion, diagnosis.codes, sentence(diagnosis.explanation))
    if check.passed:
        return Why.of(Reason.NOT_DIAGNOSED, f"It passed in the run, with {check.tolerance}, so it was not diagnosed.")
    if not one.results.complete:
        return Why.of(Reason.NOT_DIAGNOSED, "The run ended before it was diagnosed, so this may be rounding or a bug.")
    return Why.of(Reason.NOT_DIAGNOSED, "Diagnosis was off, so this may be rounding or a bug.")


def sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _failing(one: JudgedCheck) -> Finding:
    cause, reasons, message = cause_of(one)
    diagnosis = one.check.diagnosis
    if diagnosis and one.passes is not False:
        message += f" It passes on this input, but fails on {diagnosis.failing_inputs} of the others tried."
    if entry := one.suspended:
        message += f" Its entry is suspended: {entry.why_suspended(one.check.code, one.test.parameters)}."
    return one.finding(cause, message, reasons=reasons)


def _unrepeatable(test: TestResult) -> str:
    operators = ", ".join(test.nondeterministic_ops)
    named = f" No deterministic implementation: {operators}." if operators else ""
    return f"Two identical runs differ: {sentence(test.unrepeatable or '')}{named}"
