"""Selects many findings at once for an approval, by a group's name or by filters."""

from collections.abc import Collection, Sequence

from tolbot.github.results import approvals
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
from tolbot.model.patterns import matches
from tolbot.report.phrases import hides_a_failure

# Any other cause may be a bug, which a `target:` or `test:` filter alone does not select.
_MILD_CAUSES = (Cause.MISSING, Cause.DRIFT, Cause.LOOSENED)


def named_groups(findings: Sequence[Finding], upgraded: Collection[str]) -> dict[str, list[Finding]]:
    """Returns the blocking findings of each group that an approval can name in place of an ID.

    One edit, or one new runner image on the `upgraded` targets, can bring these by the hundred.
    """
    measured = [finding for finding in findings if finding.blocking and finding.test and finding.target]
    needless = [f for f in measured if f.cause is Cause.LOOSENED and f.because is None and not approvals.is_too_wide(f)]
    return {
        "loosened": needless,
        "missing": [f for f in measured if f.dropped],
        "machine": [f for f in measured if f.target in upgraded and (f.suggestion or f.cause is Cause.DRIFT)],
    }


def matching_filters(findings: Sequence[Finding], filters: Sequence[tuple[str, str]]) -> list[Finding]:
    """Returns the blocking findings that meet one filter of each kind that is given."""
    causes, targets, tests = ([v for k, v in filters if k == kind] for kind in ("cause", "target", "test"))
    return [
        finding
        for finding in findings
        if finding.blocking
        and (_filter_cause(finding) in causes if causes else _is_mild(finding))
        and (not targets or any(matches(pattern, finding.target or "") for pattern in targets))
        and (not tests or any(_matches_test(pattern, finding.test) for pattern in tests))
    ]


def _filter_cause(finding: Finding) -> Cause:
    """Returns the cause that `cause:` filters match. For a loosening that hides a failure, it is that failure's."""
    return finding.because if finding.because and hides_a_failure(finding) else finding.cause


def _is_mild(finding: Finding) -> bool:
    """Returns whether filters may select the finding without naming its cause."""
    return bool(finding.suggestion or finding.edit) or (
        _filter_cause(finding) in _MILD_CAUSES and not approvals.is_too_wide(finding)
    )


def _matches_test(pattern: str, test: str | None) -> bool:
    """Returns whether the pattern selects the test.

    As for pytest, a file or a function stands for all that is in it.
    """
    return test is not None and any(matches(pattern + rest, test) for rest in ("", "::*", "[*"))
