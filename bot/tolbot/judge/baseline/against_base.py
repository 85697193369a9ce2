"""Compares one test with its entries and with its counterpart on the base."""

from tolbot.judge.baseline.baseline import counterparts, lost_checks
from tolbot.judge.baseline.drift import drift
from tolbot.judge.baseline.inherited import mark_inherited
from tolbot.judge.baseline.loosening import loosenings_of
from tolbot.judge.core.failures import JudgedFinding, cause_of, find_failures
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.scores.findings import ScoreJudge
from tolbot.model.setting_values import Settings
from tolbot.model.tolerances import Tolerances


def compare_with_base(
    judged_test: JudgedTest,
    base: JudgedTest | None,
    base_file: Tolerances | None,
    settings: Settings,
    scores: ScoreJudge,
    is_new_case: bool = False,
) -> list[JudgedFinding]:
    """Returns all findings of one test: its failures, lost checks, loosenings and drift.

    A failure that the base has too is marked `on_base`. A new case only has the id of `base`, which has moved on.
    """
    of_scores = list(scores.findings(judged_test, base))
    missed = {item.check.check.key for item in of_scores if item.check and item.fatal}
    found = [item for item in find_failures(judged_test) if not (item.check and item.check.check.key in missed)]
    pairs = counterparts(judged_test, base)
    if base:
        counterpart = {id(judged): before for judged, before in pairs} if found else {}
        for item in found:
            mark_inherited(item, base, counterpart.get(id(item.check)))
        found += [JudgedFinding(finding, judged_test) for finding in lost_checks(judged_test, base, pairs)]
    for judged, before in pairs:
        if (
            before
            and judged.entry is None
            and judged.tolerance == before.tolerance
            and judged.check.stats == before.check.stats
            and judged.check.stored == before.check.stored
        ):
            continue  # Runs are deterministic, so most checks are exactly as on the base.
        loosenings = loosenings_of(judged, before, base_file, settings, is_new_case=is_new_case)
        found += [JudgedFinding(finding, judged_test, judged) for finding in loosenings]
        if judged.asserted and _may_drift(judged, before) and (finding := drift(judged, before)):
            found.append(JudgedFinding(finding, judged_test, judged))
    return found + of_scores


def _may_drift(judged: JudgedCheck, before: JudgedCheck | None) -> bool:
    """Returns whether to look for drift in this check.

    A new failure counts too if an entry may be offered for it, so that accepting the entry doesn't silently accept the
    lost accuracy.
    """
    if judged.check.scores:
        return False
    # The errors against two sets of stored values say nothing of each other.
    if before and judged.check.stored and before.check.stored and judged.check.stored != before.check.stored:
        return False
    if not judged.fails:
        return True
    return before is not None and not before.fails and cause_of(judged).cause.traits.offer is not None
