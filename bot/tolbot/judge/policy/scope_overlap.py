"""Keeps an offer from also covering other failures."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest, passes_under
from tolbot.judge.policy.offers import EditSource, Offer, PutEntry, Veto
from tolbot.judge.policy.vetoes import verified_cause
from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.entries import Entry
from tolbot.model.reasons import Reason
from tolbot.model.setting_values import Settings


class ScopeOverlap:
    """An index of the checks that fail, or that pass only by a loosening, for any cause but verified rounding."""

    def __init__(self, tests: Sequence[JudgedTest], settings: Settings) -> None:
        self._in_test: dict[str, list[tuple[JudgedCheck, Cause]]] = defaultdict(list)
        self._by_limit: dict[object, tuple[JudgedCheck, Cause]] = {}
        for judged_test in tests:
            for judged in judged_test.checks:
                if (judged.passes is False or judged.check.diagnosis) and judged.asserted:
                    self._add(judged, verified_cause(judged, settings))

    def _add(self, judged: JudgedCheck, cause: Cause) -> None:
        if not cause.is_rounding:
            self._in_test[judged.test.id].append((judged, cause))
            for limit in (limit_key(judged.check), *judged.check.numbers.values(), *judged.check.leans_on):
                self._by_limit.setdefault(limit, (judged, cause))

    def without_overlap(self, offer: Offer, own: JudgedCheck) -> Offer:
        """Returns the offer, narrowed or vetoed if it would also cover one of the indexed checks."""
        match offer.granted:
            case PutEntry(entry):
                return self._narrow_or_veto(offer, entry, own)
            case EditSource(check) if failure := self._sharing(check):
                other, cause = failure
                where = f"{other.check.name} in {other.test.id}, where the cause is {cause}"
                return offer.vetoed(Veto(Reason.SHARED_BOUND, f"The same number also bounds {where}."))
        return offer

    def _sharing(self, check: Check) -> tuple[JudgedCheck, Cause] | None:
        """Returns an indexed check that shares a number with this one, and its cause."""
        return next(filter(None, map(self._by_limit.get, (limit_key(check), *check.leans_on))), None)

    def _narrow_or_veto(self, offer: Offer, entry: Entry, own: JudgedCheck) -> Offer:
        """Narrows an entry to its chip if that avoids the other failures in its scope, and otherwise vetoes it.

        Two targets can share a scope, as two CPUs do, or two torch versions on one chip.
        """
        covered = [failure for failure in self._in_test.get(own.test.id, ()) if _covers(entry, *failure)]
        narrower = replace(entry, chip=own.scope.chip)
        for other, cause in covered:
            if _covers(narrower, other, cause):
                why = (
                    f"An entry for this check would also cover {other.results.run.target}, where the cause is {cause}."
                )
                return offer.vetoed(Veto(Reason.COVERS_A_FAULT, why))
        return Offer(PutEntry(narrower)) if covered else offer


def limit_key(check: Check) -> object:
    """Returns a key that is equal for bounds that one edit would widen.

    A name whose number is unknown may be used anywhere in its file.
    """
    if check.limit is None or check.numbers:
        return next(iter(check.numbers.values()), None)
    is_number = check.limit.text[:1] in "0123456789."
    return check.limit if is_number else (check.limit.file, check.limit.text), check.code_tolerance


def _covers(entry: Entry, other: JudgedCheck, cause: Cause) -> bool:
    """Returns whether the entry applies to the other check. An unverified one that would still fail doesn't count."""
    if not other.check.governed or not entry.reaches(other.scope):
        return False
    return cause is not Cause.UNVERIFIED or passes_under(other.check, entry.tolerance) is not False
