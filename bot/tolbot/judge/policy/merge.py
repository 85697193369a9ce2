"""Offers seen together: alike entries become a pattern, and edits of one number agree."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.policy.entries import widest
from tolbot.judge.policy.offers import EditSource, Offer, PutEntry, Veto
from tolbot.judge.policy.scope_overlap import limit_of
from tolbot.judge.policy.sensitivity import lost_power, too_wide
from tolbot.model import patterns
from tolbot.model.entries import Entry
from tolbot.model.findings import Finding
from tolbot.model.node_id import NodeId
from tolbot.model.reasons import Reason

LEAST_TO_MERGE = 3
WIDEST_SPAN = 3


@dataclass
class Pending:
    """An offer that has yet to go into its finding."""

    finding: Finding
    one: JudgedCheck
    offer: Offer


def merge_edits(pending: Sequence[Pending]) -> None:
    """One number gets one value, the largest that its checks need, unless that is too much for one of them."""
    groups: dict[object, list[tuple[Pending, EditSource]]] = defaultdict(list)
    for item in pending:
        if isinstance(fix := item.offer.granted, EditSource):
            groups[limit_of(fix.check)].append((item, fix))
    for group in groups.values():
        most = max((fix.tolerance for _, fix in group), key=lambda tolerance: max(tolerance.fields().values()))
        checks = [fix.check for _, fix in group]
        blinded = next((c for c in checks if c.diagnosis and lost_power(c, c.diagnosis, most)), None)
        for item, fix in group:
            if blinded:
                why = f"The same number bounds several checks, and what they need is too much for {blinded.name}."
                item.offer = item.offer.vetoed(Veto(Reason.SHARED_BOUND, why))
            else:
                item.offer = Offer(fix._replace(tolerance=most))


def merge_parameters(pending: Sequence[Pending], tests: Sequence[JudgedTest]) -> None:
    """`tests` must hold every parameter of each test, or a pattern could reach a check that nobody saw."""
    groups: dict[object, list[tuple[Pending, Entry]]] = defaultdict(list)
    for item in pending:
        if isinstance(fix := item.offer.granted, PutEntry) and (function := _function(item.one.test.id)):
            groups[function, fix.entry.scope[1:], fix.entry.replaced, item.finding.cause].append((item, fix.entry))
    siblings: dict[str | None, list[JudgedTest]] = defaultdict(list)
    for judged in tests if groups else ():
        siblings[_function(judged.test.id)].append(judged)
    for group in groups.values():
        members = [item.one for item, _ in group]
        function = _function(members[0].test.id) or ""
        if len({one.test.id for one in members}) < LEAST_TO_MERGE:
            continue
        merged = replace(widest([entry for _, entry in group]), test=f"{patterns.escape(function)}[*]")
        suits = all(_suits(merged, own, item.one) for item, own in group)
        if suits and _reaches_only(merged, members, siblings[function]):
            for item, _ in group:
                item.offer = Offer(PutEntry(merged))


def _function(test: str) -> str | None:
    return NodeId(test).function if NodeId(test).parameters.endswith("]") else None


def _suits(merged: Entry, own: Entry, one: JudgedCheck) -> bool:
    """The merged value is each member's or a little more, and no entry for the member stands in its way."""
    if one.entry or one.suspended or merged.tolerance.growth_from(own.tolerance) > WIDEST_SPAN:
        return False
    return not too_wide(one.check.stats, own.tolerance, merged.tolerance)


def _reaches_only(merged: Entry, members: Sequence[JudgedCheck], siblings: Sequence[JudgedTest]) -> bool:
    known = set(map(id, members))
    for judged in siblings:
        reached = [one for one in judged.checks if one.check.governed and merged.reaches(one.scope)]
        if any(id(one) not in known for one in reached):
            return False
        # A parameter that stopped early may hold this check too, unmeasured.
        cut_short = judged.test.outcome != "skipped" and not judged.ran_to_end
        if cut_short and not any(one.check.name == members[0].check.name for one in judged.checks):
            return False
    return True
