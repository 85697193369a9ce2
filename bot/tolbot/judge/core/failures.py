"""Finds what failed in one test and why, without looking at the base or at other tests."""

import re
from typing import NamedTuple

from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.model.suspects import merged

_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")
_RERUN = "Run it again with `tolbot run`."


class JudgedFinding(NamedTuple):
    """A finding, with the test and the check that it is about."""

    finding: Finding
    test: JudgedTest
    check: JudgedCheck | None = None
    # Whether it makes the test fail. If so, no entry can waive it.
    fatal: bool = False


class FailureCause(NamedTuple):
    """The cause of a failure, with its reason codes and a message."""

    cause: Cause
    reasons: list[Reason]
    message: str

    @classmethod
    def of(cls, reason: Reason, message: str) -> "FailureCause":
        return cls(reason.cause, [reason], message)


def find_failures(judged_test: JudgedTest) -> list[JudgedFinding]:
    """Returns the findings for a test's failing or undecided checks, its errors, and runs that don't repeat."""
    test = judged_test.test
    found = [
        JudgedFinding(_failure_finding(judged), judged_test, judged, fatal=True)
        for judged in judged_test.checks
        if judged.fails
    ]
    for judged in judged_test.checks:
        if judged.passes is None and judged.asserted and not judged.fails:
            message = (
                f"It ran with {judged.check.tolerance}; its statistics don't show whether {judged.tolerance} passes."
            )
            found.append(
                JudgedFinding(
                    judged.finding(Cause.MISSING, f"{message} {_RERUN}", reasons=[Reason.NEEDS_RERUN]),
                    judged_test,
                    judged,
                    fatal=True,
                )
            )
    if test.outcome == "missing":
        found.append(
            JudgedFinding(
                judged_test.finding(Reason.INCOMPLETE_RUN, f"The test was collected but never ran. {_RERUN}"),
                judged_test,
            )
        )
    elif error := error_outside_checks(judged_test):
        error += f"\nRaised at {test.failure.raised_at}." if test.failure and test.failure.raised_at else ""
        found.append(JudgedFinding(judged_test.finding(Reason.TEST_ERROR, error), judged_test, fatal=True))
    elif not found and test.outcome == "failed" and not judged_test.ran_to_end:
        message = f"The check that stopped this test passes now, but the rest of the test has not run. {_RERUN}"
        found.append(JudgedFinding(judged_test.finding(Reason.NEEDS_RERUN, message), judged_test, fatal=True))
    already_reported = any(item.finding.cause is Cause.NONDETERMINISTIC for item in found)
    if test.unrepeatable and test.outcome != "skipped" and not already_reported:
        finding = judged_test.finding(Reason.UNREPEATABLE, _unrepeatable_message(test))
        finite = (check for check in test.checks if not (check.stats and check.stats.nonfinite))
        finding.suspects = merged(*(check.suspects for check in finite)) or None
        found.append(JudgedFinding(finding, judged_test))
    return found


def error_outside_checks(judged: JudgedTest) -> str | None:
    """Returns the message of a failure that is not a failing check, or None if the test has none."""
    failure = judged.test.failure
    if judged.test.outcome != "failed":
        return None
    if failure and judged.stopped_by_check:
        opening = "The test also stops with" if failure.input_index else "Past its failing checks, the test stops with"
        return failure.then and f"{opening}: {failure.then}"
    return (failure and failure.message) or "The test failed, and the run did not record how."


def has_new_setup_error(judged: JudgedTest, base: JudgedTest) -> bool:
    """Returns whether set-up or teardown fails in a way that it doesn't on the base, whatever else fails on both."""
    now, then = (_NUMBER.sub("", _setup_error(judged_test).partition("\n")[0]) for judged_test in (judged, base))
    return bool(now and base.results.collection) and now.split(": ")[:2] != then.split(": ")[:2]


def _setup_error(judged: JudgedTest) -> str:
    """Returns the test's error in set-up, teardown or a subtest, or an empty string."""
    return (judged.test.failure and judged.test.failure.around) or ""


def cause_of(judged: JudgedCheck) -> FailureCause:
    """Returns why a check fails, or would fail a tighter tolerance."""
    check, stats = judged.check, judged.check.stats
    if stats and stats.nonfinite:
        kind = "infinity" if stats.nonfinite_kind == "inf" else "NaN"
        return FailureCause.of(
            Reason.NONFINITE, f"One operand has {kind} in {stats.nonfinite:,} of {stats.total:,} elements."
        )
    if check.exact and not (check.diagnosis and check.diagnosis.of_choices):
        return FailureCause.of(Reason.EXACT, f"This is not a matter of tolerance: {sentence(check.exact)}")
    if judged.test.unrepeatable:
        return FailureCause.of(Reason.UNREPEATABLE, _unrepeatable_message(judged.test))
    if diagnosis := check.diagnosis:
        return FailureCause(diagnosis.effective_cause, diagnosis.reason_codes, sentence(diagnosis.explanation))
    if check.passed:
        return FailureCause.of(
            Reason.NOT_DIAGNOSED, f"It passed in the run, with {check.tolerance}, so it was not diagnosed."
        )
    if not judged.results.complete:
        return FailureCause.of(
            Reason.NOT_DIAGNOSED, "The run ended before it was diagnosed, so this may be rounding or a bug."
        )
    return FailureCause.of(Reason.NOT_DIAGNOSED, "Diagnosis was off, so this may be rounding or a bug.")


def sentence(text: str) -> str:
    """Returns the text with a full stop, unless it already ends as a sentence does."""
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _failure_finding(judged: JudgedCheck) -> Finding:
    cause, reasons, message = cause_of(judged)
    diagnosis = judged.check.diagnosis
    if diagnosis and judged.passes is not False:
        message += f" It passes on this input, but fails on {diagnosis.failing_inputs} of the others tried."
    if entry := judged.suspended:
        message += (
            f" Its entry is suspended: {entry.why_suspended(judged.check.code_tolerance, judged.test.parameters)}."
        )
    finding = judged.finding(cause, message, reasons=reasons)
    if diagnosis and diagnosis.of_choices:  # The difference of two tokens means nothing.
        finding.max_abs = finding.max_rel = finding.rmse = None
    if cause in (Cause.NONFINITE, Cause.NONDETERMINISTIC):
        finding.suspects = merged(finding.suspects or (), judged.check.suspects) or None
    return finding


def _unrepeatable_message(test: TestResult) -> str:
    operators = ", ".join(test.nondeterministic_ops)
    named = f" No deterministic implementation: {operators}." if operators else ""
    return f"Two identical runs differ: {sentence(test.unrepeatable or '')}{named}"
