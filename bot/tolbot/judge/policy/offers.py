"""The kinds of offer, and how an offer is written into a finding."""

from typing import NamedTuple

from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.findings import Finding
from tolbot.model.migrations import strip_edit_advice
from tolbot.model.reasons import Reason
from tolbot.model.spans import Edit, SourceSpan
from tolbot.model.stats import json_float
from tolbot.numerics.criteria import cost_of, criterion_of
from tolbot.numerics.scales import scale_of


class Veto(NamedTuple):
    """A reason not to suggest a tolerance."""

    reason: Reason
    # A sentence to open the finding's message with. Empty if the message already gives the reason.
    why: str = ""


class PutEntry(NamedTuple):
    """A fix that writes an entry to `tolerances.json`."""

    entry: Entry

    @property
    def tolerance(self) -> Tolerance:
        return self.entry.tolerance


class EditSource(NamedTuple):
    """A fix that edits the number of a bound written by hand."""

    check: Check
    tolerance: Tolerance

    @property
    def number(self) -> SourceSpan | None:
        return self.check.numbers.get(criterion_of(self.check).component)

    def text(self, tolerance: Tolerance) -> str:
        """Returns the tolerance as the test's source would spell it, in the bound's own unit."""
        value, scale = tolerance.fields()[criterion_of(self.check).component], scale_of(self.check.stats)
        return scale.format(value) if scale else f"{value:g}"


Fix = PutEntry | EditSource


class Offer(NamedTuple):
    """A fix, and the vetoes against it.

    With no veto, the fix is verified. With one, an entry is only a candidate, and an edit is advice at most.
    """

    fix: Fix | None
    vetoes: tuple[Veto, ...] = ()

    @property
    def granted(self) -> Fix | None:
        """The fix, if nothing vetoes it."""
        return None if self.vetoes else self.fix

    def vetoed(self, veto: Veto) -> "Offer":
        return self._replace(vetoes=(*self.vetoes, veto))


def fill_offer(finding: Finding, offer: Offer, in_force: Tolerance | None) -> None:
    """Writes an offer into a finding, as a suggestion, a candidate, an edit or advice, with the vetoes' reasons."""
    fix, vetoes = offer
    finding.reasons = list(dict.fromkeys((*finding.reasons, *(veto.reason for veto in vetoes))))
    if fix or Reason.AS_LARGE_AS_VALUES in finding.reasons:
        finding.message = " ".join((*(veto.why for veto in vetoes if veto.why), finding.message))
    if fix is None:
        return
    if finding.cause.is_rounding and not all(veto.reason.cause.is_rounding for veto in vetoes):
        finding.cause = Cause.UNVERIFIED
    if isinstance(fix, EditSource):
        _fill_edit(finding, fix, verified=not vetoes)
        return
    finding.suggestion, finding.candidate = (None, fix.entry) if vetoes else (fix.entry, None)
    if in_force:
        record_cost(finding, in_force, fix.tolerance)


def offer_tightening(finding: Finding, entry: Entry, in_force: Tolerance) -> None:
    """Offers an audit's tighter entry. It needs no diagnosis to be a suggestion, as long as it loosens nothing."""
    looser = entry.tolerance.looser_than(in_force)
    fill_offer(finding, Offer(PutEntry(entry), (Veto(Reason.UNCONFIRMED),) * looser), in_force)


def offer_from_log(finding: Finding, entry: Entry, in_force: Tolerance | None) -> None:
    """Offers an entry that was sized from a log. Nothing verified it, so it is only a candidate."""
    fill_offer(finding, Offer(PutEntry(entry), (Veto(Reason.FROM_A_LOG),)), in_force)


def record_cost(finding: Finding, before: Tolerance, after: Tolerance) -> None:
    """Records how much the tolerance grows, and the smallest relative error that the check catches before and after."""
    finding.growth = json_float(after.growth_from(before))
    if stats := finding.stats:
        old, new = (cost_of(stats, tolerance).smallest_error_caught for tolerance in (before, after))
        finding.cost = json_float(old), json_float(new)


def _fill_edit(finding: Finding, fix: EditSource, verified: bool) -> None:
    """Sets the finding's `edit` if the fix is verified, and adds advice on how to change the bound by hand."""
    check, number, new = fix.check, fix.number, fix.text(fix.tolerance)
    finding.reasons.append(Reason.BOUND_IN_CODE)
    if verified and number:
        finding.edit = Edit(number.file, number.line, number.text, new)
    if finding.is_too_large or not finding.cause.traits.offer:
        return
    was = "" if number and number == check.limit else f" from {fix.text(check.tolerance)}"
    is_rounding = finding.cause.is_rounding and Reason.LOSSY_FORMULA not in finding.reasons
    when = "In the source" if is_rounding else "Only if you have verified that this is rounding"
    shared = "Don't widen this bound as it is: give this check one of its own first."
    diagnosis = finding.diagnosis or Diagnosis(cause=finding.cause, explanation="", against=check.tolerance)
    advice = (
        shared * (Reason.SHARED_BOUND in finding.reasons),
        strip_edit_advice(diagnosis.advice or ""),
        f"No entry reaches a bound written by hand. {when}, change {check.bound}{was} to {new}.",
    )
    finding.diagnosis = replace(diagnosis, advice=" ".join(filter(None, advice)))
