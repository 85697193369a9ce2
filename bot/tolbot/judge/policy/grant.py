"""Decides what each failing check is offered. A runner measures and may veto; it never grants."""

from collections.abc import Sequence

from tolbot.judge.core.failures import JudgedFinding, cause_of
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.policy.entries import entry_for
from tolbot.judge.policy.merge import Pending, merge_edits, merge_parameters
from tolbot.judge.policy.offers import EditSource, Offer, PutEntry, Veto, fill_offer
from tolbot.judge.policy.scope_overlap import ScopeOverlap
from tolbot.judge.policy.score_limits import offer_limits
from tolbot.judge.policy.sensitivity import is_as_large_as_the_values, newly_blind
from tolbot.judge.policy.vetoes import own_vetoes
from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.reasons import TOO_LARGE, Reason
from tolbot.model.setting_values import Settings
from tolbot.numerics.scales import COUNT, MISSES, SHARE, scale_of
from tolbot.numerics.sizing import size_without_replays

_AS_LARGE = "No tolerance is offered: the error is so large that one for it would pass nearly any result."


def grant(found: Sequence[JudgedFinding], tests: Sequence[JudgedTest], settings: Settings, *, saw_all: bool) -> None:
    """Puts an offer into each finding that may have one.

    `saw_all` says that `tests` holds every parameter of each test, on every target.
    """
    offer_limits(found)
    failing = [
        (item.finding, item.check)
        for item in found
        if item.check and item.finding.cause.traits.offer and not item.check.check.scores
    ]
    if not failing:
        return
    overlap = ScopeOverlap(tests, settings)
    pending = [
        Pending(finding, judged, overlap.without_overlap(offer(judged, settings), judged))
        for finding, judged in failing
    ]
    merge_edits(pending)
    if saw_all:
        merge_parameters(pending, tests)
    for item in pending:
        fill_offer(item.finding, item.offer, item.judged.tolerance)
        entry = None if item.finding.is_too_large else item.finding.candidate
        if entry and newly_blind(item.judged.check.stats, item.judged.tolerance, entry.tolerance):
            item.finding.message += " With the candidate, an all-zero output would pass."


def offer(judged: JudgedCheck, settings: Settings) -> Offer:
    """Returns the offer for one failing check, without regard to any other check."""
    (cause, reasons, _), check, diagnosis = cause_of(judged), judged.check, judged.check.diagnosis
    vetoes = own_vetoes(judged, settings) if cause.is_rounding else tuple(map(Veto, reasons))
    if not cause.traits.offer:
        return Offer(None, vetoes)
    if not check.governed and not _is_editable(check):
        return Offer(None, (*vetoes, Veto(Reason.OUT_OF_REACH)))
    if not cause.is_rounding and is_as_large_as_the_values(check):
        return Offer(None, (*vetoes, Veto(Reason.AS_LARGE_AS_VALUES, _AS_LARGE)))
    proposed = diagnosis.proposed if diagnosis else size_without_replays(check, judged.tolerance)
    unconfirmed = cause.is_rounding and diagnosis is not None and not (diagnosis.confirmed or diagnosis.withheld)
    if (
        unconfirmed
        or not proposed
        or not proposed.same_rule(judged.tolerance)
        or not proposed.looser_than(judged.tolerance)
    ):
        return Offer(None, vetoes or (Veto(Reason.UNCONFIRMED),))
    if check.bound:
        return Offer(EditSource(check, proposed), vetoes)
    return Offer(PutEntry(entry_for(judged, proposed, _entry_reason(judged, cause, vetoes))), vetoes)


def _is_editable(check: Check) -> bool:
    """Returns whether the check is a bound written by hand whose number may be edited.

    A bound on a count or share of elements may not be: rounding is no reason to let more elements be wrong by any
    amount. Nor may a lower bound that the test measures, since it has no factor to edit.
    """
    scale = scale_of(check.stats)
    if scale in (SHARE, COUNT, MISSES) or (scale and scale.to_lower_bound and check.tolerance.multiplier is not None):
        return False
    return check.bound is not None


def _entry_reason(judged: JudgedCheck, cause: Cause, vetoes: Sequence[Veto]) -> str:
    """Returns the text for the entry's `reason`."""
    if not cause.is_rounding:
        return "Not verified as rounding"
    if any(veto.reason in TOO_LARGE for veto in vetoes):
        return "Rounding, but the check then catches little"
    diagnosis = judged.check.diagnosis
    precision = (diagnosis and diagnosis.precision) or judged.check.dtype or "Floating-point"
    return f"{precision} rounding{', mostly in the reference' if cause is Cause.REFERENCE else ''}"
