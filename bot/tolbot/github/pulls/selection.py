"""Names for many findings at once, in an approval."""

from collections.abc import Collection, Sequence

from tolbot.github.results import approvals
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
from tolbot.model.patterns import matches
from tolbot.report.phrases import hides_a_failure

# All else may be a bug, which a target or a test pattern alone doesn't take in.
_MILD = (Cause.MISSING, Cause.DRIFT, Cause.LOOSENED)


def in_groups(findings: Sequence[Finding], upgraded: Collection[str]) -> dict[str, list[Finding]]:
    """What one edit, or one new image on the `upgraded` targets, brings by the hundred."""
    measured = [finding for finding in findings if finding.blocking and finding.test and finding.target]
    needless = [f for f in measured if f.cause is Cause.LOOSENED and f.because is None and not approvals.is_too_wide(f)]
    return {
        "loosened": needless,
        "missing": [f for f in measured if f.dropped],
        "machine": [f for f in measured if f.target in upgraded and (f.suggestion or f.cause is Cause.DRIFT)],
    }


def matching(findings: Sequence[Finding], filters: Sequence[tuple[str, str]]) -> list[Finding]:
    """The blocking findings that meet one filter of each kind that is given."""
    causes, targets, tests = ([v for k, v in filters if k == kind] for kind in ("cause", "target", "test"))
    return [
        finding
        for finding in findings
        if finding.blocking
        and (_cause(finding) in causes if causes else _is_mild(finding))
        and (not targets or any(matches(pattern, finding.target or "") for pattern in targets))
        and (not tests or any(_names(pattern, finding.test) for pattern in tests))
    ]


def _cause(finding: Finding) -> Cause:
    """A loosening that hides a failure goes by that failure's cause."""
    return finding.because if finding.because and hides_a_failure(finding) else finding.cause


def _is_mild(finding: Finding) -> bool:
    return bool(finding.suggestion or finding.edit) or (_cause(finding) in _MILD and not approvals.is_too_wide(finding))


def _names(pattern: str, test: str | None) -> bool:
    """As for pytest, a file or a function stands for all that is in it."""
    return test is not None and any(matches(pattern + rest, test) for rest in ("", "::*", "[*"))
