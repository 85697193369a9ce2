"""Puts findings into a report: unique IDs, worst first, with the counts and the verdict."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.judge.core.reproduce import add_commands
from tolbot.model.causes import Cause
from tolbot.model.entries import Entry
from tolbot.model.findings import Counts, Finding, Report, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.results import Results
from tolbot.model.tolerances import FILE_NAME


def summarise(
    findings: Iterable[Finding], runs: Sequence[Results], tests: Sequence[JudgedTest], notes: Iterable[str] = ()
) -> Report:
    ordered = sorted(findings, key=_order)
    seen: Counter[str] = Counter()
    for finding in ordered:
        seen[finding.id] += 1
        if seen[finding.id] > 1:  # One test can report twice, as with two seeds.
            finding.id = finding_id(finding.id, seen[finding.id])
    add_commands(ordered, runs)
    outcomes = Counter(judged.outcome for judged in tests)
    ran = (judged.test for judged in tests if judged.test.outcome in ("passed", "failed"))
    return Report(
        verdict="fail" if any(finding.blocking for finding in ordered) else "pass",
        counts=Counts(
            tests=len(tests),
            passed=outcomes["passed"],
            failed=outcomes["failed"],
            skipped=outcomes["skipped"],
            observed=sum(bool(judged.checks) for judged in tests),
        ),
        findings=ordered,
        notes=list(notes),
        unobserved=sorted({test.id for test in ran if not test.checks}),
        runs=[results.run for results in runs],
    )


def about_entry(cause: Cause, entry: Entry, message: str, like: Finding | None = None) -> Finding:
    """A finding about an entry itself, with the figures of `like`. It doesn't block."""
    own: dict[str, Any] = {
        "id": finding_id(cause, *entry.identity),
        "test": entry.test,
        "check": entry.check,
        "target": None,
        "cause": cause,
        "reasons": [Reason.STALE] if cause is Cause.STALE else [],
        "message": message,
        "blocking": False,
        "file": FILE_NAME,
        "line": None,
        "entry": entry,
    }
    own |= {} if entry.waive else entry.tolerance.fields()
    return replace(like, **own) if like else Finding(**own)


def _order(finding: Finding) -> tuple[object, ...]:
    """A loosening that covers a bug ranks with that bug."""
    rank = min(finding.cause.rank, (finding.because or finding.cause).rank)
    place = finding.test or "", finding.check or "", finding.target or ""
    return not finding.blocking, rank, *place, finding.id, finding.message, finding.rmse or 0
