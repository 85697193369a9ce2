"""Finds stored expected values that moved by more than the base's tolerance, and what the move covers."""

import math

from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.stored_values import SUMS, StoredValues
from tolbot.numerics.scales import scale_of
from tolbot.numerics.thresholds import MOVED_SUM_SIGMAS, SIDE_ERROR_LIMITS


def moved_expected_values(judged: JudgedCheck, before: JudgedCheck | None) -> Finding | None:
    """Returns a `loosened` finding if both versions of a check compare with stored values, and those moved too far."""
    new, old = judged.check.stored, before and before.check.stored
    if not (before and new and old) or new.digest == old.digest or judged.check.discarded:
        return None
    failure = (judged if new.count < old.count else before).test.failure
    if new.count != old.count and failure and not failure.finished:  # A failure ended the loop.
        return None
    atol, rtol = _allowed(before, old)
    if not (moved := _largest_move(new, old, atol, rtol)):
        return None
    because, covers = _what_it_covers(judged, moved, atol + rtol * old.largest)
    if new.count != old.count:
        what = f"{old.count:,} stored expected values were replaced by {new.count:,}, which are not known to be within"
    else:
        how_far = f"by {'about ' * bool(old.sums)}{moved:.3g}" if moved < 1e290 else "to or from NaN or infinity"
        what = f"The stored expected values moved {how_far}, beyond"
    message = f"{what} the base's {before.tolerance}. {covers}"
    finding = judged.finding(Cause.LOOSENED, message, because=because, reasons=[Reason.EXPECTED_CHANGED])
    # An approval is for these values alone. A wider tolerance on the same check is a finding of its own.
    finding.id = finding_id(finding.id, old.digest, new.digest)
    # The check's own statistics are of the new values, and would pass for the size of the move.
    finding.entry = finding.diagnosis = finding.remedy = finding.parts_at = finding.stats = None
    finding.suspects, finding.repair = (judged.check.against and judged.check.against.suspects) or None, None
    finding.mismatched = finding.max_rel = finding.rmse = None
    finding.max_abs = moved if moved < 1e290 else None
    return finding


def _allowed(before: JudgedCheck, old: StoredValues) -> tuple[float, float]:
    """Returns the base's tolerance as an `atol` and an `rtol` in the unit of the values."""
    tolerance, stats = before.tolerance, before.check.stats
    if tolerance.multiplier is not None:
        return tolerance.multiplier * ((stats and stats.ref_max_abs) or 0.0), 0.0
    if (scale := scale_of(stats)) and scale.relative:
        return scale.relative(tolerance.atol) * old.largest, 0.0
    return min(tolerance.atol, 1e30) ** (1 / old.power), tolerance.rtol


def _largest_move(new: StoredValues, old: StoredValues, atol: float, rtol: float) -> float:
    """Returns how far a value moved too far, or zero if none is known to have. Infinite for other counts."""

    def is_near(now: float, then: float) -> bool:
        return abs(now - then) <= atol + rtol * abs(then)

    if new.count != old.count:
        # Values may be added or removed, as long as the others stay, in their order.
        fewer, more = sorted((new, old), key=lambda values: values.count)
        rest = iter(more.sample if not more.sums or len(set(more.sample)) == 1 else ())
        return 0.0 if all(any(is_near(value, other) for other in rest) for value in fewer.sample) else math.inf
    pairs = zip(new.sample, old.sample, strict=False)
    if moves := [abs(now - then) for now, then in pairs if not is_near(now, then)]:
        return max(moves)
    # A sum shows a move between the sampled values. If some sums are unchanged, then only a few values moved.
    noise = 1e-13 * old.largest * math.sqrt(old.count)
    changes = [abs(now - then) for now, then in zip(new.sums, old.sums, strict=False) if abs(now - then) > noise]
    terms = len(changes) if len(changes) < SUMS else math.ceil(old.count / SUMS)
    allowed = (atol + rtol * old.largest) * min(terms, MOVED_SUM_SIGMAS * math.sqrt(terms))
    return max((change for change in changes if change > allowed), default=0.0)


def _what_it_covers(judged: JudgedCheck, moved: float, allowed: float) -> tuple[Cause, str]:
    against, stats = judged.check.against, judged.check.stats
    if against is None:
        return Cause.UNVERIFIED, "What that covers was not diagnosed. `tolbot run --base --against` does that."
    if against.same_math is None:
        return Cause.UNVERIFIED, "What that covers could not be verified."
    if not against.same_math:
        return Cause.LOGIC, "That covers a change that is not rounding."
    # The old values were within the tolerance of the base's result, and the new ones are near the change's.
    explained = 2 * allowed + SIDE_ERROR_LIMITS[1] * (against.rounding or 0.0)
    if moved <= explained and judged.passes and not (stats and stats.nonfinite):
        return Cause.ROUNDING, "That covers a change of rounding."
    return (
        Cause.UNVERIFIED,
        "That is more than rounding explains, so the test's inputs or its machine may have changed.",
    )
