"""One test against its entries and its counterpart on the base."""

from tolbot.judge.baseline.baseline import counterparts, lost_checks
from tolbot.judge.baseline.drift import drift
from tolbot.judge.baseline.inherited import mark_inherited
from tolbot.judge.baseline.loosening import loosened
from tolbot.judge.core.failures import Found, cause_of, failures
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.model.setting_values import Settings
from tolbot.model.tolerances import Tolerances


def compare(
    judged: JudgedTest, base: JudgedTest | None, base_file: Tolerances | None, settings: Settings
) -> list[Found]:
    found = failures(judged)
    pairs = counterparts(judged, base)
    if base:
        counterpart = {id(one): before for one, before in pairs} if found else {}
        for item in found:
            mark_inherited(item, base, counterpart.get(id(item.check)))
        found += [Found(finding, judged) for finding in lost_checks(judged, base, pairs)]
    for one, before in pairs:
        if before and one.entry is None and one.tolerance == before.tolerance and one.check.stats == before.check.stats:
            continue  # Runs are deterministic, so most checks are just as they were.
        if finding := loosened(one, before, base_file, settings):
            found.append(Found(finding, judged, one))
        if one.asserted and _may_drift(one, before) and (finding := drift(one, before)):
            found.append(Found(finding, judged, one))
    return found


def _may_drift(one: JudgedCheck, before: JudgedCheck | None) -> bool:
    """A new failure drifts too where an entry is on offer: accepting the entry must not accept the loss unseen."""
    if not one.fails:
        return True
    return before is not None and not before.fails and cause_of(one).cause.traits.offer is not None
