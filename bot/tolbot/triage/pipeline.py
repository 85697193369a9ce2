"""Builds findings from the failures in logs. A log cannot prove rounding, so it yields a candidate at most."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tolbot.judge.policy.offers import offer_from_log
from tolbot.model.causes import Cause
from tolbot.model.entries import Entry, Scope, Tolerance
from tolbot.model.findings import Counts, Finding, Report, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.stats import JsonFloat, json_float
from tolbot.triage.logs.dedup import UNCOUNTED
from tolbot.triage.logs.records import Log, LoggedFailure, Message
from tolbot.triage.plausibility import Ruling, assess_message
from tolbot.triage.scopes import ScopeOverrides, dtype_of, how_to_verify, scope_of

_CANDIDATES_NOTE = (
    "A log cannot tell rounding from a bug, and shows only a test's first failure. Verify each candidate."
)


class _Case(NamedTuple):
    """One message of a failed test, with its ruling. Each becomes a finding."""

    failure: LoggedFailure
    message: Message
    ruling: Ruling
    target: str | None


def triage(logs: Sequence[Log], given: ScopeOverrides | None = None) -> Report:
    """Returns the report for some logs.

    It passes only if every log ends with its test runner's own count of no failures, and shows no mismatch.
    """
    given = given or ScopeOverrides()
    groups: dict[Scope, dict[str, _Case]] = defaultdict(dict)
    for log, name in zip(logs, _short_names(logs), strict=True):
        for failure in log.failures:
            scope = scope_of(failure, given)
            target = name if len(logs) > 1 else given.chip or scope.device
            for message, ruling in _rulings(failure):
                key = finding_id(_scope_for_id(scope), ruling.cause, message.mismatched, message.max_abs, message.rmse)
                groups[scope].setdefault(key, _Case(failure, message, ruling, target))
    findings = [
        finding for scope, cases in groups.items() for finding in _findings(scope, _without_bare_mentions(cases))
    ]
    findings.sort(key=lambda finding: (finding.cause.rank, finding.candidate is not None))
    clean = all(log.complete and log.counts.passed and not log.counts.failed for log in logs)
    notes = [note for log in logs for note in (*log.notes, *_what_was_missed(log))]
    notes += [_CANDIDATES_NOTE] * any(finding.candidate for finding in findings)
    passed = clean and not findings
    return Report(verdict="pass" if passed else "fail", counts=_counts(logs), findings=findings, notes=notes)


def _scope_for_id(scope: Scope) -> str:
    """Returns the scope as a finding's id hashes it. The text must stay the same when `Scope` gains a field."""
    names = ("test", "check", "dtype", "device", "chip", "mode")
    return f"Scope({', '.join(f'{name}={getattr(scope, name)!r}' for name in names)})"


def _short_names(logs: Sequence[Log]) -> list[str]:
    """Returns each log's file name, or each one's whole path if two share a name."""
    names = [log.source.rpartition("/")[2] for log in logs]
    return names if len(set(names)) == len(names) else [log.source for log in logs]


def _rulings(failure: LoggedFailure) -> Iterator[tuple[Message, Ruling]]:
    """Yields each message of a failure with its ruling. A failure without messages yields an empty one."""
    for message in failure.messages or (Message(),):
        if failure.unrepeatable:
            yield message, Ruling(Reason.UNREPEATABLE, failure.unrepeatable)
        elif failure.messages:
            ruling = assess_message(message, message.dtype or dtype_of(failure))
            yield message, Ruling(ruling.reason, f"{ruling.why} {failure.caveat}") if failure.caveat else ruling
        elif failure.error:
            yield message, Ruling(Reason.TEST_ERROR, f"No comparison that tolbot can read: {failure.error.strip()}")
        else:
            yield message, Ruling(Reason.TEST_ERROR, "It failed, and the log doesn't say how.")


def _without_bare_mentions(cases: dict[str, _Case]) -> dict[str, _Case]:
    """Drops the cases that only mention the test, if another case describes its failure."""
    bare = [key for key, case in cases.items() if case.message == Message() and case.ruling.cause is not Cause.ERROR]
    bare += [key for key, case in cases.items() if not case.failure.messages and not case.failure.error]
    return {key: case for key, case in cases.items() if key not in bare} or cases


def _findings(scope: Scope, cases: dict[str, _Case]) -> Iterator[Finding]:
    """Yields the findings of one test.

    An entry from a log applies to the whole test, so a candidate must suit every failure of that test.
    """
    proposals = [case.ruling.proposed for case in cases.values()]
    widest = _widest([proposed for proposed in proposals if proposed]) if all(proposals) else None
    for key, (failure, message, ruling, target) in cases.items():
        finding = _finding(key, failure, message, ruling, target)
        if ruling.proposed and failure.test is None:
            finding.message += f" It would pass with {ruling.proposed}, but the log doesn't name the test."
        elif ruling.proposed and widest is None:
            finding.message += " No candidate: it would also apply to this test's other failure."
        elif widest:
            old = _in_force(message)
            offer_from_log(finding, _candidate(scope, widest, old, finding), old)
        if finding.cause.traits.diagnosed:
            finding.message += f"\n{how_to_verify(failure, scope)}"
        yield finding


def _widest(proposals: list[Tolerance]) -> Tolerance | None:
    """Returns a tolerance that covers all the proposals, or None if only some of them use the ratio rule."""
    multipliers = [proposed.multiplier for proposed in proposals if proposed.multiplier is not None]
    if multipliers:
        return Tolerance(multiplier=max(multipliers)) if len(multipliers) == len(proposals) else None
    return Tolerance(max(proposed.atol for proposed in proposals), max(proposed.rtol for proposed in proposals))


def _in_force(message: Message) -> Tolerance | None:
    """Returns the tolerance that the message states, if it states one."""
    if message.rmse is not None:
        return Tolerance(multiplier=message.multiplier) if message.multiplier else None
    return None if message.atol is None else Tolerance(message.atol, message.rtol or 0)


def _candidate(scope: Scope, new: Tolerance, old: Tolerance | None, finding: Finding) -> Entry:
    statistics = {name: getattr(finding, name) for name in ("mismatched", "total", "max_abs", "rmse")}
    evidence = {name: value for name, value in statistics.items() if value is not None}
    return Entry.of(scope, new, reason="Sized from a log; not verified", replaces=old, evidence=evidence)


def _finding(key: str, failure: LoggedFailure, message: Message, ruling: Ruling, target: str | None) -> Finding:
    return Finding(
        id=key,
        test=failure.test,
        target=target,
        cause=ruling.cause,
        reasons=[ruling.reason],
        message=ruling.why,
        file=failure.file,
        line=failure.line,
        dtype=message.dtype or dtype_of(failure),
        mismatched=message.mismatched,
        total=message.total,
        max_abs=_storable(message.max_abs),
        max_rel=_storable(message.max_rel),
        atol=_finite(message.atol),
        rtol=_finite(message.rtol),
        multiplier=_finite(message.multiplier),
        rmse=_storable(message.rmse),
        ref_rmse=_storable(message.ref_rmse),
    )


def _storable(value: float | None) -> JsonFloat | None:
    return None if value is None else json_float(value)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _what_was_missed(log: Log) -> Iterator[str]:
    """Yields a note if no failure was read from the log, or fewer than its test runner counted."""
    failed, read = log.counts.failed, len(log.failures)
    if not read and not failed and log.complete and log.counts.passed:
        yield f"{log.source}: no failure found, and the log reports {log.counts.passed:,} passed. Nothing was measured."
    elif not read and not failed:
        yield f"{log.source}: no failure found, and no sign that a test run ended and passed. Check that it is whole."
    elif not read:
        yield f"{log.source}: the log reports {failed:,} failed, but names none. Run pytest with -ra and tracebacks."
    elif failed > read:
        yield f"{log.source}: the log reports {failed:,} failed; {read:,} distinct failures were read."


def _counts(logs: Sequence[Log]) -> Counts:
    """Sums the test runners' own counts. Where a log has none, its failures are counted."""
    failed = sum(max(log.counts.failed, len({f.test for f in log.failures if f.caveat != UNCOUNTED})) for log in logs)
    passed, skipped = sum(log.counts.passed for log in logs), sum(log.counts.skipped for log in logs)
    observed = sum(len({failure.test for failure in log.failures if failure.messages}) for log in logs)
    return Counts(tests=failed + passed + skipped, passed=passed, failed=failed, skipped=skipped, observed=observed)
