"""Sorts a report's findings into groups, in the order that every output follows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tolbot.model.causes import Subject
from tolbot.model.findings import Finding, Report
from tolbot.model.reasons import Reason

# One check's findings that differ only in their target and statistics.
Row = list[Finding]


class Group(NamedTuple):
    """The findings that one fix would answer. `lead` speaks for them all, and is in the first row."""

    lead: Finding
    # The rows of one check are next to each other.
    rows: list[Row]

    @property
    def findings(self) -> list[Finding]:
        return [finding for row in self.rows for finding in row]

    @property
    def tests(self) -> int:
        return len({row[0].test for row in self.rows})


def groups_of(report: Report) -> list[Group]:
    """Returns the groups: blocking ones first, faults before rounding, then by repair, place, size and cause.

    Findings with one `group` stay together if they also block, or don't, for one reason. So that a check appears once,
    its other findings join it, unless they point to another line or are a worse failure, as on another target.
    """
    members: dict[object, list[Finding]] = defaultdict(list)
    first_of_check: dict[object, Finding] = {}
    for finding in sorted(report.findings, key=lambda finding: (not finding.blocking, not finding.places)):
        host = first_of_check.setdefault((check_of(finding), _status(finding)), finding)
        joins = finding.check and (not finding.places or finding.places[0].where == host.places[0].where)
        is_worse = finding.cause.traits.subject is Subject.COMPARISON and finding.cause.rank < host.cause.rank
        members[(host if joins and not is_worse else finding).group, _status(finding)].append(finding)
    return sorted(map(_group, members.values()), key=_order)


def _order(group: Group) -> tuple[int, ...]:
    lead = group.lead
    return not lead.blocking, lead.cause.is_rounding, not lead.repair, -group.tests if lead.places else 0


def check_of(finding: Finding) -> object:
    """Returns a key that is equal for the findings of one check, on any target."""
    return (finding.test, finding.check, finding.dtype) if finding.test and finding.target else finding.id


def worst(findings: Sequence[Finding]) -> Finding:
    """Returns the finding whose tolerance or error grew most, and then the one with the greatest difference."""
    return max(findings, key=lambda f: (float(f.growth or f.error_growth or 0), float(f.max_abs or 0)))


def _status(finding: Finding) -> object:
    return finding.blocking, finding.on_base, bool(finding.waived)


def _group(findings: Sequence[Finding]) -> Group:
    lead = _best_supported([finding for finding in findings if finding.group == findings[0].group])
    by_check: dict[object, dict[object, Row]] = {check_of(lead): {_row_key(lead): []}}
    for finding in findings:
        by_check.setdefault(check_of(finding), {}).setdefault(_row_key(finding), []).append(finding)
    return Group(lead, [row for rows in by_check.values() for row in rows.values()])


def _best_supported(findings: Sequence[Finding]) -> Finding:
    """Returns the worst of the findings with the commonest sentence on their place. Those with a repair go first."""
    by_text: dict[str, list[Finding]] = defaultdict(list)
    for finding in [finding for finding in findings if finding.repair] or findings:
        by_text[finding.places[0].text if finding.places else ""].append(finding)
    return worst(max(by_text.values(), key=len))


def _row_key(finding: Finding) -> object:
    expected_changed = Reason.EXPECTED_CHANGED in finding.reasons
    return finding.cause, finding.because, bool(finding.suggestion), finding.is_too_large, expected_changed
