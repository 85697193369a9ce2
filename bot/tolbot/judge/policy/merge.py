"""Merges offers: similar entries become one pattern, and edits of the same number get the same value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.policy.entries import widest
from tolbot.judge.policy.offers import EditSource, Offer, PutEntry, Veto
from tolbot.judge.policy.scope_overlap import limit_key
from tolbot.judge.policy.sensitivity import sensitivity_veto, why_too_wide
from tolbot.model import patterns
from tolbot.model.entries import Entry
from tolbot.model.findings import Finding
from tolbot.model.node_id import NodeId
from tolbot.model.reasons import Reason

# The fewest tests that become a pattern, and how many times wider than a test's own entry the pattern may be.
MIN_TESTS_TO_MERGE = 3
MAX_MERGE_GROWTH = 3


@dataclass
class Pending:
    """An offer that has yet to go into its finding."""

    finding: Finding
    judged: JudgedCheck
    offer: Offer


def merge_edits(pending: Sequence[Pending]) -> None:
    """Gives each number the largest value that its checks need, or vetoes its edits if that is too wide for one."""
    groups: dict[object, list[tuple[Pending, EditSource]]] = defaultdict(list)
    for item in pending:
        if isinstance(fix := item.offer.granted, EditSource):
            groups[limit_key(fix.check)].append((item, fix))
    for group in groups.values():
        largest = max((fix.tolerance for _, fix in group), key=lambda tolerance: max(tolerance.fields().values()))
        checks = [fix.check for _, fix in group]
        blinded = next((c for c in checks if c.diagnosis and sensitivity_veto(c, c.diagnosis, largest)), None)
        for item, fix in group:
            if blinded:
                why = f"The same number bounds several checks, and what they need is too much for {blinded.name}."
                item.offer = item.offer.vetoed(Veto(Reason.SHARED_BOUND, why))
            else:
                item.offer = Offer(fix._replace(tolerance=largest))


def merge_parameters(pending: Sequence[Pending], tests: Sequence[JudgedTest]) -> None:
    """Replaces similar entries for the parameters of one test with a single `test[*]` entry.

    `tests` must hold every parameter of each test, or the pattern could apply to a check that no run saw.
    """
    groups: dict[object, list[tuple[Pending, Entry]]] = defaultdict(list)
    for item in pending:
        if isinstance(fix := item.offer.granted, PutEntry) and (function := _function(item.judged.test.id)):
            groups[function, fix.entry.scope[1:], fix.entry.replaced, item.finding.cause].append((item, fix.entry))
    siblings: dict[str | None, list[JudgedTest]] = defaultdict(list)
    for judged_test in tests if groups else ():
        siblings[_function(judged_test.test.id)].append(judged_test)
    for group in groups.values():
        members = [item.judged for item, _ in group]
        function = _function(members[0].test.id) or ""
        if len({judged.test.id for judged in members}) < MIN_TESTS_TO_MERGE:
            continue
        merged = replace(widest([entry for _, entry in group]), test=f"{patterns.escape(function)}[*]")
        suits = all(_suits(merged, own, item.judged) for item, own in group)
        if suits and _reaches_only(merged, members, siblings[function]):
            for item, _ in group:
                item.offer = Offer(PutEntry(merged))


def _function(test: str) -> str | None:
    """Returns the id of a parametrized test without its parameters, or None for any other test."""
    return NodeId(test).function if NodeId(test).parameters.endswith("]") else None


def _suits(merged: Entry, own: Entry, judged: JudgedCheck) -> bool:
    """Returns whether the merged tolerance is close enough to the check's own, and the check has no entry yet."""
    if judged.entry or judged.suspended or merged.tolerance.growth_from(own.tolerance) > MAX_MERGE_GROWTH:
        return False
    return not why_too_wide(judged.check.stats, own.tolerance, merged.tolerance)


def _reaches_only(merged: Entry, members: Sequence[JudgedCheck], siblings: Sequence[JudgedTest]) -> bool:
    """Returns whether the merged entry is sure to apply to no check other than `members`."""
    known = set(map(id, members))
    for judged_test in siblings:
        reached = [judged for judged in judged_test.checks if judged.check.governed and merged.reaches(judged.scope)]
        if any(id(judged) not in known for judged in reached):
            return False
        # A parameter that stopped early may hold this check too, unmeasured.
        stopped_early = judged_test.test.outcome != "skipped" and not judged_test.ran_to_end
        if stopped_early and not any(judged.check.name == members[0].check.name for judged in judged_test.checks):
            return False
    return True
