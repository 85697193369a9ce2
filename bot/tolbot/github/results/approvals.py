"""Decides what an approval covers.

An approval is stored as grants. A grant is a fingerprint of exact values, so it holds for those and for no others.
"""

import base64
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tolbot.judge.edits.python_source import is_number
from tolbot.judge.policy.sensitivity import why_too_wide
from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.findings import Finding, Report
from tolbot.model.results import Results
from tolbot.numerics.sizing import round_up


def offered_entry(finding: Finding) -> Entry | None:
    """Returns the entry that the finding offers, whether as a suggestion or as a candidate."""
    return finding.suggestion or finding.candidate


def grants_for(finding: Finding, code_commit: str) -> list[str]:
    """Returns the grants that approving the finding gives. `code_commit` is the last commit not made by the bot."""
    if entry := offered_entry(finding):
        return sorted({_grant_for_entry(entry, None), _grant_for_entry(entry, _covered_by_offer(finding))})
    return sorted(
        {
            _grant_for_finding(finding, code_commit, None),
            _grant_for_finding(finding, code_commit, _unless_rounding(finding.because)),
        }
    )


def grant_as_written(entry: Entry) -> str:
    """Returns the grant for an entry as it is committed.

    That can differ from a finding's offer: where two targets share a scope, the wider of their offers is written.
    """
    return _grant_for_entry(entry, None)


def grant_for_numbers(test: str, check: Check, new: Mapping[str, float]) -> str:
    """Returns the grant for a check's tolerance in test code, with the values in `new` replacing some of its numbers.

    The parts of the tolerance that have no number in the code go into the fingerprint too.
    """
    written = {part: float(n.text) if is_number(n.text) else n.text for part, n in check.numbers.items()} | dict(new)
    unwritten = {part: value for part, value in check.code_tolerance.fields().items() if part not in written}
    return _fingerprint("numbers", test, check.name, check.dtype, written, unwritten)


def grant_for_edit(finding: Finding, measured: str, *, committed: bool) -> str:
    """Returns the grant for a failure at the commit `measured` that a changed number in test code fixes.

    `committed` says whether the bot changed the number, or the author still has to.
    """
    return _fingerprint("edit", finding.id, measured, committed)


def in_code_grants(findings: Sequence[Finding], runs: Sequence[Results]) -> dict[str, str]:
    """Maps the ID of each loosening in test code to the grant of the edit that makes it.

    A loosening that hides anything but rounding is left out.
    """
    wanted = {
        (f.target, f.test, f.check, f.dtype, f.line): f.id
        for f in findings
        if f.cause is Cause.LOOSENED and (f.previous or f.score) and not f.entry and not _unless_rounding(f.because)
    }
    return {
        wanted[key]: grant_for_numbers(test.id, check, {})
        for results in (runs if wanted else ())
        for test in results.tests
        for check in test.checks
        if check.numbers and (key := (results.run.target, test.id, check.name, check.dtype, check.line)) in wanted
    }


def digest(
    repository: str, pull: int, head: str, findings: Sequence[Finding], code_commit: str, *, edits: bool = False
) -> str:
    """Returns the 12 characters that an approval must quote.

    They change with the head commit, with any value on offer, and with what a bulk approval would take.
    """
    offered = sorted((finding.id, grants_for(finding, code_commit)) for finding in findings)
    offered += [(finding.id, [_fingerprint(finding.edit)]) for finding in findings if edits and finding.edit]
    return _hash(
        repository, pull, head, offered, sorted(f.id for f in approvable_in_bulk(findings, edits=edits))
    ).hex()[:12]


def approvable_in_bulk(findings: Sequence[Finding], *, edits: bool = False) -> list[Finding]:
    """Returns the blocking findings that the digest alone approves, with no ID or reason.

    Those are changes that were diagnosed as rounding or noise, on checks that did not drift and would still catch
    errors. With `edits`, they include the edits of hand-written bounds.
    """
    drifted = {(f.test, f.check, f.dtype) for f in findings if f.cause is Cause.DRIFT}
    drifted_entry_keys = {f.suggestion.key for f in findings if f.suggestion and (f.test, f.check, f.dtype) in drifted}
    return [
        finding
        for finding in findings
        if finding.blocking
        and (
            finding.suggestion.key not in drifted_entry_keys if finding.suggestion else _needs_no_reason(finding, edits)
        )
        and (finding.test, finding.check, finding.dtype) not in drifted
    ]


def awaits_push(finding: Finding, granted: Mapping[str, str]) -> bool:
    """Returns whether the entry that the finding offers is approved, and only has to be pushed."""
    entry = offered_entry(finding)
    return entry is not None and _grant_for_entry(entry, _covered_by_offer(finding)) in granted


def apply_grants(
    report: Report, granted: Mapping[str, str], code_commit: str, other_grants: Mapping[str, str]
) -> Report:
    """Returns a copy of the report in which the findings that `granted` covers no longer block.

    `granted` maps each grant to who approved it, and why. `other_grants` maps some findings' IDs to one more grant that
    covers them.
    """
    findings = (
        [_apply_to_finding(finding, granted, code_commit, other_grants) for finding in report.findings]
        if granted
        else report.findings
    )
    return with_findings(report, findings)


def with_findings(report: Report, findings: Iterable[Finding]) -> Report:
    """Returns a copy of the report with these findings, blocking ones first, and the verdict that they give."""
    ordered = sorted(findings, key=lambda finding: not finding.blocking)
    verdict = "fail" if any(finding.blocking for finding in ordered) else "pass"
    return msgspec.structs.replace(report, findings=ordered, verdict=verdict)


def _apply_to_finding(
    finding: Finding, granted: Mapping[str, str], code_commit: str, other_grants: Mapping[str, str]
) -> Finding:
    """Returns the finding as waived if a grant covers it. An approved entry blocks until it is pushed."""
    if not finding.blocking:
        return finding
    if approval := granted.get(other_grants.get(finding.id, "")):
        return msgspec.structs.replace(finding, blocking=False, waived=approval)
    if offered_entry(finding):
        if not awaits_push(finding, granted):
            return finding
        waiting = f"{finding.message} Its entry is approved, and has yet to be pushed to the branch."
        return msgspec.structs.replace(finding, message=waiting)
    approval = granted.get(_grant_for_finding(finding, code_commit, _unless_rounding(finding.because)))
    if not approval and finding.cause is Cause.LOOSENED and finding.entry:
        # With no base results the runner doesn't diagnose a check that passes, which says nothing against the entry.
        undiagnosed = finding.because is Cause.UNVERIFIED and not finding.diagnosis
        approval = granted.get(
            _grant_for_entry(finding.entry, None if undiagnosed else _unless_rounding(finding.because))
        )
    return msgspec.structs.replace(finding, blocking=False, waived=approval) if approval else finding


def _needs_no_reason(finding: Finding, edits: bool) -> bool:
    """Returns whether a finding that has no suggestion can be approved in bulk."""
    if finding.edit and not finding.because:
        return edits
    return finding.because is not None and not _unless_rounding(finding.because) and not is_too_wide(finding)


def is_too_wide(finding: Finding) -> bool:
    """Returns whether a loosening widens the tolerance so far that the check catches little."""
    new = Tolerance(finding.atol or 0.0, finding.rtol or 0.0, finding.multiplier)
    return finding.previous is not None and why_too_wide(finding.stats, finding.previous, new) is not None


def _covered_by_offer(finding: Finding) -> Cause | None:
    """Returns the cause that the offered entry will cover, as `because` will give it once the entry is in the file.

    None means rounding. A candidate is unverified, whatever its cause.
    """
    return None if finding.suggestion else Cause.UNVERIFIED


def _unless_rounding(cause: Cause | None) -> Cause | None:
    """Returns the cause, or None if it is rounding or a score's noise.

    It goes into the grant, so that a tolerance that was approved for rounding is not approved for a bug that it later
    hides.
    """
    return None if cause in (None, Cause.NOISE) or (cause and cause.is_rounding) else cause


def _grant_for_entry(entry: Entry, covers: Cause | None) -> str:
    return _fingerprint("entry", _approved_values(entry), covers)


def _grant_for_finding(finding: Finding, code_commit: str, covers: Cause | None) -> str:
    """Returns the grant for a finding that offers no entry: a loosening, or a waived failure."""
    if score := finding.score:
        # A failing score may vary, but a waiver doesn't cover a miss of another size.
        miss = -score.limits.margin(score.value) if isinstance(score.value, float) and not score.previous else 0.0
        doublings = math.ceil(math.log2(miss)) if finding.cause.traits.steady_error and 0 < miss < math.inf else None
        return _fingerprint(finding.id, score.limits, score.previous, doublings, covers)
    if finding.cause is Cause.LOOSENED:
        tolerances = finding.atol, finding.rtol, finding.multiplier, finding.previous
        return _fingerprint(finding.id, tolerances, _approved_values(finding.entry), covers)
    size = (
        round_up(finding.max_abs) if finding.cause.traits.steady_error and isinstance(finding.max_abs, float) else None
    )
    # A result that was excused for one commit has to arrive for the next.
    absent = finding.test is None or (finding.cause is Cause.MISSING and not finding.dropped)
    return _fingerprint(finding.id, size, code_commit if absent else None)


def _approved_values(entry: Entry | None) -> object:
    """Returns the parts of an entry that an approval covers: scope, waiver, tolerances and evidence."""
    if entry is None:
        return None
    evidence = {name: float(v) if isinstance(v, int) else v for name, v in (entry.evidence or {}).items()}
    *scope, waive = entry.identity
    return (scope, waive), entry.tolerance, entry.replaced, evidence


def _fingerprint(*parts: object) -> str:
    return base64.b64encode(_hash(*parts)[:12]).decode()


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).digest()
