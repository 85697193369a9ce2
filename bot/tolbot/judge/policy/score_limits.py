"""Offers a new limit for each score that noise took past its own."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import NamedTuple

from tolbot.judge.core.failures import JudgedFinding
from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.judge.scores.verdict import is_wider_than_noise, moved_outward, record_cost, shortfall
from tolbot.model.findings import Finding
from tolbot.model.reasons import Reason
from tolbot.model.scores import Limits, Score, ScoreEvidence
from tolbot.model.spans import Edit, SourceSpan
from tolbot.numerics.history import Noise

_PLAIN_NUMBER = re.compile(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d\d?)?")


class _Miss(NamedTuple):
    """A miss by noise."""

    finding: Finding
    evidence: ScoreEvidence
    score: Score
    noise: Noise

    def new_number(self, old: float, slope: float) -> Decimal:
        """Returns the value that the number needs, rounded outward by less than half a standard deviation."""
        needed = old + shortfall(self.noise, self.evidence.limits) / slope
        step = Decimal(10) ** math.floor(math.log10(self.noise.std / abs(slope) / 2))
        return (Decimal(needed) / step).to_integral_value(ROUND_CEILING if slope > 0 else ROUND_FLOOR) * step

    def propose(self, limits: Limits) -> None:
        self.evidence.proposed = limits
        record_cost(self.evidence, self.noise, self.evidence.limits, limits)

    def refuse(self, reason: Reason, why: str) -> None:
        self.finding.reasons.append(reason)
        self.finding.message += f" {why}"


def offer_limits(found: Sequence[JudgedFinding]) -> None:
    """Gives each `noise` finding an edit, or the limit to set by hand. Misses that share a number get one value."""
    by_number: dict[SourceSpan, list[_Miss]] = defaultdict(list)
    for item in found:
        evidence = item.finding.score
        if (
            not (item.finding.reasons == [Reason.NOISE] and item.check and evidence and evidence.std)
            or evidence.mean is None
        ):
            continue
        score = item.check.check.scores[0]
        miss = _Miss(item.finding, evidence, score, Noise(evidence.mean, evidence.std, len(evidence.history)))
        wanted = moved_outward(evidence.limits, needed := shortfall(miss.noise, evidence.limits))
        if needed < 0:
            miss.refuse(Reason.UNCONFIRMED, "No limit is offered: by the recorded limit, the check should have passed.")
        elif evidence.limits.low is not None and wanted.low is not None and wanted.low <= 0 < evidence.limits.low:
            miss.refuse(Reason.TOO_WIDE, "No limit is offered: the noise is so large that a score of 0 would pass.")
        elif (number := _editable_number(score)) and not item.check.entry:
            by_number[number].append(miss)
        else:
            where = "its entry" if item.check.entry else "where the test gets its limit"
            miss.propose(wanted)
            miss.refuse(
                Reason.OUT_OF_REACH, f"There is no one number to edit. Change {where}, so that it must be {wanted}."
            )
    others = [item.check for item in found if item.check and item.fatal and item.finding.reasons != [Reason.NOISE]]
    for number, misses in by_number.items():
        _offer(number, misses, next((judged for judged in others if _depends_on(judged, number)), None))


def _offer(number: SourceSpan, misses: Sequence[_Miss], fault: JudgedCheck | None) -> None:
    """Gives the misses one edit, unless it would excuse a `fault` that shares the number, or too much for one."""
    old = float(number.text)
    new = max((miss.new_number(old, miss.score.slope) for miss in misses), key=lambda value: abs(float(value) - old))
    moved = [(miss, moved_outward(miss.evidence.limits, (float(new) - old) * miss.score.slope)) for miss in misses]
    suits_all = all(
        shortfall(miss.noise, limits) < miss.noise.std / 100
        and not is_wider_than_noise(miss.noise, miss.evidence.limits, limits)
        for miss, limits in moved
    )
    for miss, limits in moved:
        if fault or not suits_all or new < 0:
            other = f"{fault.test.id}, for which it must not change" if fault else "a score that needs another limit"
            miss.refuse(Reason.SHARED_BOUND, f"Its number is shared with {other}. Give this check one of its own.")
        else:
            miss.propose(limits)
            miss.finding.edit = Edit(number.file, number.line, number.text, f"{new.normalize():f}")


def _editable_number(score: Score) -> SourceSpan | None:
    is_plain = score.number and _PLAIN_NUMBER.fullmatch(score.number.text)
    return score.number if is_plain and 1e-9 < abs(score.slope) < 1e9 else None


def _depends_on(judged: JudgedCheck, number: SourceSpan) -> bool:
    check = judged.check
    own = [score.number for score in check.scores if score.number]
    return number in (*(own or check.numbers.values()), *check.leans_on)
