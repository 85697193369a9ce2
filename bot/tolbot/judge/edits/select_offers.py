"""Selects the offers of a report that go into `tolerances.json`."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from tolbot.judge.policy.entries import widest
from tolbot.model.entries import Entry
from tolbot.model.errors import InputError
from tolbot.model.findings import Finding, Report


def select_findings(report: Report, only: Collection[str] = (), reason: str | None = None) -> list[Finding]:
    """Returns every finding with a suggestion, or those whose IDs are in `only`.

    A finding that has only a candidate must be named, and needs a `reason`.
    """
    if reason is not None and not reason.strip():
        raise InputError("--reason is empty. Say why the tolerance is right.")
    if not only:
        return [finding for finding in report.findings if finding.suggestion]
    known = {finding.id: finding for finding in report.findings}
    for name in only:
        if not (finding := known.get(name)):
            raise InputError(f"no finding has the ID {name[:40]!r}. `tolbot check` lists those that are still open.")
        if not finding.suggestion and not finding.candidate:
            raise InputError(f"finding {name} ({finding.cause}) offers no tolerance. Fix the test or the code.")
        if not finding.suggestion and reason is None:
            status = "rounding, but too large to verify" if finding.cause.is_rounding else "not verified as rounding"
            raise InputError(f"finding {name} is {status}. Add --reason to say why it is safe.")
    return [known[name] for name in dict.fromkeys(only)]


def entries_for(findings: Iterable[Finding], reason: str | None = None) -> list[Entry]:
    """Returns one entry for each scope that the findings have an offer for.

    Where several targets, or an entry in force, share a scope, the entry is wide enough for them all.
    """
    by_scope: dict[object, list[Entry]] = defaultdict(list)
    for finding in findings:
        if offer := finding.suggestion or finding.candidate:
            by_scope[offer.key].append(replace(offer, reason=reason.strip()) if reason else offer)
            if finding.entry and finding.entry.key == offer.key:
                by_scope[offer.key].append(finding.entry)
    return [widest(alike) for alike in by_scope.values()]
