"""Keeps an offer clear of the other failures that it would reach."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest, passes_under
from tolbot.judge.policy.offers import EditSource, Offer, PutEntry, Veto
from tolbot.judge.policy.vetoes import vouched_cause
from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.entries import Entry
from tolbot.model.reasons import Reason
from tolbot.model.setting_values import Settings


class ScopeOverlap:
    """The checks that fail, or that only a loosening passes, for anything but vouched rounding."""

    def __init__(self, tests: Sequence[JudgedTest], settings: Settings) -> None:
        self._in_test: dict[str, list[tuple[JudgedCheck, Cause]]] = defaultdict(list)
        self._under_limit: dict[object, tuple[JudgedCheck, Cause]] = {}
        for judged in tests:
            for one in judged.checks:
                if (one.passes is False or one.check.diagnosis) and one.asserted:
                    self._add(one, vouched_cause(one, settings))

    def _add(self, one: JudgedCheck, cause: Cause) -> None:
        if not cause.is_rounding:
            self._in_test[one.test.id].append((one, cause))
            for limit in (limit_of(one.check), *one.check.numbers.values(), *one.check.leans_on):
                self._under_limit.setdefault(limit, (one, cause))

    def cleared(self, offer: Offer, own: JudgedCheck) -> Offer:
        match offer.granted:
            case PutEntry(entry):
                return self._entry(offer, entry, own)
            case EditSource(check) if suspect := self._sharing(check):
                other, cause = suspect
                where = f"{other.check.name} in {other.test.id}, where the cause is {cause}"
                return offer.vetoed(Veto(Reason.SHARED_BOUND, f"The same number also bounds {where}."))
        return offer

    def _sharing(self, check: Check) -> tuple[JudgedCheck, Cause] | None:
        return next(filter(None, map(self._under_limit.get, (limit_of(check), *check.leans_on))), None)

    def _entry(self, offer: Offer, entry: Entry, own: JudgedCheck) -> Offer:
        """Two targets can share a scope, as two CPUs or two torch versions on one chip do."""
        covered = [suspect for suspect in self._in_test.get(own.test.id, ()) if _covers(entry, *suspect)]
        narrower = replace(entry, chip=own.scope.chip)
        for other, cause in covered:
            if _covers(narrower, other, cause):
                why = (
                    f"An entry for this check would also reach {other.results.run.target}, where the cause is {cause}."
                )
                return offer.vetoed(Veto(Reason.COVERS_A_FAULT, why))
        return Offer(PutEntry(narrower)) if covered else offer


def limit_of(check: Check) -> object:
    """Equal for bounds that one edit would widen. A name whose number is unknown may be used anywhere in its file."""
    if check.limit is None or check.numbers:
        return next(iter(check.numbers.values()), None)
    is_number = check.limit.text[:1] in "0123456789."
    return check.limit if is_number else (check.limit.file, check.limit.text), check.code


def _covers(entry: Entry, other: JudgedCheck, cause: Cause) -> bool:
    if not other.check.governed or not entry.reaches(other.scope):
        return False
    return cause is not Cause.UNVERIFIED or passes_under(other.check, entry.tolerance) is not False
