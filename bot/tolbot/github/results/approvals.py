"""What an approval covers. A grant is a fingerprint of exact values, so it holds for those and for no others."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tolbot.judge.edits.python_source import is_number
from tolbot.judge.policy.sensitivity import too_wide
from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.findings import Finding, Report
from tolbot.model.results import Results
from tolbot.numerics.sizing import round_up


def offer(finding: Finding) -> Entry | None:
    return finding.suggestion or finding.candidate


def grants_for(finding: Finding, code: str) -> list[str]:
    """What approving the finding gives. `code` is the last commit that the bot did not make."""
    if entry := offer(finding):
        return sorted({_for_entry(entry, None), _for_entry(entry, _covered_by_offer(finding))})
    return sorted({_for_finding(finding, code, None), _for_finding(finding, code, _grave(finding.because))})


def grant_as_written(entry: Entry) -> str:
    """Where two targets share a scope, the entry that is written is the wider of their offers."""
    return _for_entry(entry, None)


def for_numbers(test: str, check: Check, new: Mapping[str, float]) -> str:
    """A check with the numbers that test code gives it, and `new` in place of some. What has no number counts too."""
    spelt = {part: float(n.text) if is_number(n.text) else n.text for part, n in check.numbers.items()} | dict(new)
    unspelt = {part: value for part, value in check.code.fields().items() if part not in spelt}
    return _fingerprint("numbers", test, check.name, check.dtype, spelt, unspelt)


def for_edit(finding: Finding, measured: str, *, committed: bool) -> str:
    """A failure at the commit `measured`, whose number has been changed, or is for the author to change."""
    return _fingerprint("edit", finding.id, measured, committed)


def in_code(findings: Sequence[Finding], runs: Sequence[Results]) -> dict[str, str]:
    """For each loosening in test code that covers rounding at most, the grant of the edit that makes it."""
    wanted = {
        (f.target, f.test, f.check, f.dtype, f.line): f.id
        for f in findings
        if f.cause is Cause.LOOSENED and not f.entry and not _grave(f.because)
    }
    return {
        wanted[key]: for_numbers(test.id, check, {})
        for results in (runs if wanted else ())
        for test in results.tests
        for check in test.checks
        if check.numbers and (key := (results.run.target, test.id, check.name, check.dtype, check.line)) in wanted
    }


def digest(
    repository: str, pull: int, head: str, findings: Sequence[Finding], code: str, *, edits: bool = False
) -> str:
    """Changes with the head commit, with any value on offer, and with what a bulk approval would take."""
    offered = sorted((finding.id, grants_for(finding, code)) for finding in findings)
    offered += [(finding.id, [_fingerprint(finding.edit)]) for finding in findings if edits and finding.edit]
    return _hash(repository, pull, head, offered, sorted(f.id for f in in_bulk(findings, edits=edits))).hex()[:12]


def in_bulk(findings: Sequence[Finding], *, edits: bool = False) -> list[Finding]:
    """The blocking changes that were diagnosed as rounding, and that cost nothing else. With `edits`, bounds too."""
    drifted = {(f.test, f.check, f.dtype) for f in findings if f.cause is Cause.DRIFT}
    shared = {f.suggestion.key for f in findings if f.suggestion and (f.test, f.check, f.dtype) in drifted}
    return [
        finding
        for finding in findings
        if finding.blocking
        and (finding.suggestion.key not in shared if finding.suggestion else _is_plain(finding, edits))
        and (finding.test, finding.check, finding.dtype) not in drifted
    ]


def awaits_push(finding: Finding, granted: Mapping[str, str]) -> bool:
    entry = offer(finding)
    return entry is not None and _for_entry(entry, _covered_by_offer(finding)) in granted


def honour(report: Report, granted: Mapping[str, str], code: str, also: Mapping[str, str]) -> Report:
    """A copy in which the findings that `granted` covers no longer block. Its values say who approved, and why.

    `also` gives some findings' IDs a further grant that will do.
    """
    findings = [_honoured(finding, granted, code, also) for finding in report.findings] if granted else report.findings
    return with_findings(report, findings)


def with_findings(report: Report, findings: Iterable[Finding]) -> Report:
    ordered = sorted(findings, key=lambda finding: not finding.blocking)
    verdict = "fail" if any(finding.blocking for finding in ordered) else "pass"
    return msgspec.structs.replace(report, findings=ordered, verdict=verdict)


def _honoured(finding: Finding, granted: Mapping[str, str], code: str, also: Mapping[str, str]) -> Finding:
    if not finding.blocking:
        return finding
    if approval := granted.get(also.get(finding.id, "")):
        return msgspec.structs.replace(finding, blocking=False, waived=approval)
    if offer(finding):
        if not awaits_push(finding, granted):
            return finding
        waiting = f"{finding.message} Its entry is approved, and has yet to be pushed to the branch."
        return msgspec.structs.replace(finding, message=waiting)
    approval = granted.get(_for_finding(finding, code, _grave(finding.because)))
    if not approval and finding.cause is Cause.LOOSENED and finding.entry:
        # With no base results the runner doesn't diagnose a check that passes, which says nothing against the entry.
        undiagnosed = finding.because is Cause.UNVERIFIED and not finding.diagnosis
        approval = granted.get(_for_entry(finding.entry, None if undiagnosed else _grave(finding.because)))
    return msgspec.structs.replace(finding, blocking=False, waived=approval) if approval else finding


def _is_plain(finding: Finding, edits: bool) -> bool:
    if finding.edit and not finding.because:
        return edits
    return finding.because is not None and finding.because.is_rounding and not is_too_wide(finding)


def is_too_wide(finding: Finding) -> bool:
    new = Tolerance(finding.atol or 0.0, finding.rtol or 0.0, finding.multiplier)
    return finding.previous is not None and too_wide(finding.stats, finding.previous, new) is not None


def _covered_by_offer(finding: Finding) -> Cause | None:
    """As `because` will have it once the entry is in the file. Nothing vouches for a candidate, whatever its cause."""
    return None if finding.suggestion else Cause.UNVERIFIED


def _grave(cause: Cause | None) -> Cause | None:
    """A tolerance that was approved over rounding is not approved over a bug that it comes to cover."""
    return None if cause is None or cause.is_rounding else cause


def _for_entry(entry: Entry, covers: Cause | None) -> str:
    return _fingerprint("entry", _values(entry), covers)


def _for_finding(finding: Finding, code: str, covers: Cause | None) -> str:
    if finding.cause is Cause.LOOSENED:
        tolerances = finding.atol, finding.rtol, finding.multiplier, finding.previous
        return _fingerprint(finding.id, tolerances, _values(finding.entry), covers)
    size = round_up(finding.max_abs) if finding.cause.traits.steady and isinstance(finding.max_abs, float) else None
    # A result that was excused for one commit has to arrive for the next.
    absent = finding.test is None or (finding.cause is Cause.MISSING and not finding.dropped)
    return _fingerprint(finding.id, size, code if absent else None)


def _values(entry: Entry | None) -> object:
    if entry is None:
        return None
    evidence = {name: float(v) if isinstance(v, int) else v for name, v in (entry.evidence or {}).items()}
    *scope, waive = entry.identity
    return (scope, waive), entry.tolerance, entry.replaced, evidence


def _fingerprint(*parts: object) -> str:
    return base64.b64encode(_hash(*parts)[:12]).decode()


def _hash(*parts: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).digest()
