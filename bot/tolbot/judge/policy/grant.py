"""Decides what each failing check is offered. A runner measures and may veto; it never grants."""

from collections.abc import Sequence

from tolbot.judge.core.failures import Found, cause_of
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.policy.entries import entry_for
from tolbot.judge.policy.merge import Pending, merge_edits, merge_parameters
from tolbot.judge.policy.offers import EditSource, Offer, PutEntry, Veto, fill
from tolbot.judge.policy.scope_overlap import ScopeOverlap
from tolbot.judge.policy.sensitivity import is_as_large_as_the_values, newly_blind
from tolbot.judge.policy.vetoes import own_vetoes
from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.reasons import TOO_LARGE, Reason
from tolbot.model.setting_values import Settings
from tolbot.numerics.scales import COUNT, MISSES, SHARE, scale_of
from tolbot.numerics.sizing import size_on_the_run

_AS_LARGE = "No tolerance is offered: the error is so large that one for it would pass nearly any result."


def grant(found: Sequence[Found], tests: Sequence[JudgedTest], settings: Settings, *, saw_all: bool) -> None:
    """Fills the offers in. With `saw_all`, `tests` holds every parameter of each test, on every target."""
    failing = [(item.finding, item.check) for item in found if item.check and item.finding.cause.traits.offer]
    if not failing:
        return
    suspects = ScopeOverlap(tests, settings)
    pending = [Pending(finding, one, suspects.cleared(offer(one, settings), one)) for finding, one in failing]
    merge_edits(pending)
    if saw_all:
        merge_parameters(pending, tests)
    for item in pending:
        fill(item.finding, item.offer, item.one.tolerance)
        entry = None if item.finding.is_too_large else item.finding.candidate
        if entry and newly_blind(item.one.check.stats, item.one.tolerance, entry.tolerance):
            item.finding.message += " With the candidate, an all-zero output would pass."


def offer(one: JudgedCheck, settings: Settings) -> Offer:
    """For one failing check, taken alone."""
    (cause, reasons, _), check, diagnosis = cause_of(one), one.check, one.check.diagnosis
    vetoes = own_vetoes(one, settings) if cause.is_rounding else tuple(map(Veto, reasons))
    if not cause.traits.offer:
        return Offer(None, vetoes)
    if not check.governed and not _is_editable(check):
        return Offer(None, (*vetoes, Veto(Reason.OUT_OF_REACH)))
    if not cause.is_rounding and is_as_large_as_the_values(check):
        return Offer(None, (*vetoes, Veto(Reason.AS_LARGE_AS_VALUES, _AS_LARGE)))
    proposed = diagnosis.proposed if diagnosis else size_on_the_run(check, one.tolerance)
    untried = cause.is_rounding and diagnosis is not None and not (diagnosis.confirmed or diagnosis.withheld)
    if untried or not proposed or not proposed.same_rule(one.tolerance) or not proposed.looser_than(one.tolerance):
        return Offer(None, vetoes or (Veto(Reason.UNCONFIRMED),))
    if check.bound:
        return Offer(EditSource(check, proposed), vetoes)
    return Offer(PutEntry(entry_for(one, proposed, _grounds(one, cause, vetoes))), vetoes)


def _is_editable(check: Check) -> bool:
    """Rounding is no ground to let more elements be wrong by any amount, and a measured floor has no factor."""
    scale = scale_of(check.stats)
    if scale in (SHARE, COUNT, MISSES) or (scale and scale.to_floor and check.tolerance.multiplier is not None):
        return False
    return check.bound is not None


def _grounds(one: JudgedCheck, cause: Cause, vetoes: Sequence[Veto]) -> str:
    """The entry's `reason`."""
    if not cause.is_rounding:
        return "Not verified as rounding"
    if any(veto.reason in TOO_LARGE for veto in vetoes):
        return "Rounding, but the check then catches little"
    diagnosis = one.check.diagnosis
    precision = (diagnosis and diagnosis.precision) or one.check.dtype or "Floating-point"
    return f"{precision} rounding{', mostly in the reference' if cause is Cause.REFERENCE else ''}"
