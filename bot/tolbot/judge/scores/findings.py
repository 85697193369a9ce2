"""The findings about scores: one that misses its limit, and a limit that moved the lenient way."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from tolbot.judge.core.failures import FailureCause, JudgedFinding, error_outside_checks
from tolbot.judge.core.outcomes import JudgedCheck, JudgedTest
from tolbot.judge.coverage.coverage import by_target
from tolbot.judge.scores.history import Histories, history_after, limits_of, paired
from tolbot.judge.scores.verdict import Track, is_wider_than_noise, outward_move, record_cost
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.results import Results
from tolbot.model.scores import Limits, Score, ScoreHistory
from tolbot.numerics.history import NOISE_SIGMAS

# With no history, a miss that the base has too blocks if it is this many times as large.
_WORSE_MISS = 2
# These describe a comparison of tensors.
_NOT_FOR_SCORES: Mapping[str, None] = dict.fromkeys(
    ("mismatched", "total", "max_abs", "max_rel", "rmse", "atol", "rtol", "stats", "diagnosis")
)


class Measured(NamedTuple):
    """One score of a test, under the limits now in force. `judged` is its check, with that score alone."""

    judged: JudgedCheck
    score: Score
    name: str
    label: str
    limits: Limits
    misses: bool

    @property
    def title(self) -> str:
        return f"`{self.name}`" + f" for {self.label}" * bool(self.label)

    @property
    def value(self) -> float:
        return float(self.score.value)


class ScoreJudge:
    """Judges scores by the history in the default branch's results. A pull request's own could say anything."""

    def __init__(self, default_branch: Sequence[Results]) -> None:
        runs = by_target(default_branch)

        def histories(target: str) -> Histories:
            return history_after(runs.get(target, []))

        self._histories = cache(histories)

    def findings(self, test: JudgedTest, base: JudgedTest | None) -> Iterator[JudgedFinding]:
        """Yields a finding for each of the test's scores that misses its limit, or whose limit is more lenient."""
        if not (scores := _scores_of(test)):
            return
        target, test_id = (base or test).key
        histories = dict(enumerate(self._histories(target).get(test_id, ())))
        earlier = _scores_of(base) if base else {}
        history_of = paired(scores, histories)
        # Where the test ran to its end, the scores that are left pair in order, so a new name hides no loosening.
        before_of = paired(scores, earlier, or_in_order=test.ran_to_end)
        unreached = [] if test.ran_to_end else [s for index, s in earlier.items() if index not in before_of.values()]
        for index, score in scores.items():
            history, before = histories.get(history_of.get(index, -1)), earlier.get(before_of.get(index, -1))
            if score.misses:
                finding = _miss(score, Track.of(history, score.limits), before, unreached)
                finding.on_base |= before is None and base is not None and _fails_unrecorded(base)
                yield JudgedFinding(finding, test, score.judged, fatal=True)
            # The base may have stopped short of the score, and the history has the limits that it last had.
            stopped_short = history and base and not base.ran_to_end
            old = before.limits if before else history.limits if history and stopped_short else None
            if old and outward_move(old, score.limits) > 0:
                yield JudgedFinding(_loosening(score, old, history, before), test, score.judged)
        names = {score.name for score in scores.values()}
        for index, lost in earlier.items():
            if test.ran_to_end and lost.label and lost.name in names and index not in before_of.values():
                message = f"The base holds {lost.title} to a limit, and this change no longer does."
                finding = _finding(lost, Cause.MISSING, message, [Reason.DROPPED])
                yield JudgedFinding(replace(finding, dropped=True, line=test.test.line), test)


def _scores_of(test: JudgedTest) -> dict[int, Measured]:
    found = []
    for judged in test.checks:
        for score in () if judged.check.discarded else judged.check.scores:
            limits, value = limits_of(score, judged.check, judged.tolerance), float(score.value)
            passes = score.passed if judged.tolerance == judged.check.tolerance else limits.margin(value) >= 0
            misses = judged.fails and not passes
            alone = replace(judged, check=replace(judged.check, scores=[score]))
            found.append(Measured(alone, score, score.name, score.label, limits, misses))
    return dict(enumerate(found))


def _miss(score: Measured, track: Track, before: Measured | None, unreached: Sequence[Measured]) -> Finding:
    """Returns the finding for a score that misses its limit."""
    if math.isfinite(score.value):
        cause, reasons, why = track.cause(score.value, score.limits)
        strictly = "" if score.limits.margin(score.value) else " That limit itself doesn't pass."
        message = f"{score.title} is {score.value:.6g}, and must be {score.limits}.{strictly} {why}"
    else:
        cause, reasons, message = FailureCause.of(Reason.NONFINITE, f"{score.title} is NaN or infinite.")
    finding = _finding(score, cause, message, reasons)
    finding.score = track.evidence(score.score, score.limits)
    if before and cause is Cause.NOISE and any(_shares_its_number(before, other) for other in unreached):
        finding.reasons.append(Reason.SHARED_BOUND)
        finding.message += " Its number also limits a score that the test didn't reach. Give it one of its own."
    if before and before.misses:
        finding.on_base = not _is_worse(score.value, before.value, score.limits, track)
        finding.message += "" if finding.on_base else f" It fails on the base too, with {before.value:.6g}."
    return finding


def _loosening(score: Measured, old: Limits, history: ScoreHistory | None, before: Measured | None) -> Finding:
    track, new = Track.of(history, old), score.limits
    because, reasons, why = _what_it_covers(track, score.value, old, new)
    message = f"{score.title} had to be {old}, and now must be {new}. It is {score.value:.6g}. {why}".strip()
    finding = _finding(score, Cause.LOOSENED, message, [Reason.LOOSENED, *reasons])
    finding.because, finding.previous_entry = because, before.judged.entry if before else None
    finding.score = replace(track.evidence(score.score, new), previous=old)
    if track.noise and track.noise.std and not track.change:
        record_cost(finding.score, track.noise, old, new)
    return finding


def _finding(score: Measured, cause: Cause, message: str, reasons: list[Reason]) -> Finding:
    finding = replace(score.judged.finding(cause, "", reasons=reasons), message=message, **_NOT_FOR_SCORES)
    return replace(finding, id=finding_id(finding.id, score.label)) if score.label else finding


def _fails_unrecorded(base: JudgedTest) -> bool:
    """Returns whether the base fails an assertion and records no score, as an earlier release does for a miss."""
    if any(judged.check.scores for judged in base.checks):
        return False
    is_an_assertion = (error_outside_checks(base) or "").startswith(("assert", "AssertionError"))
    return is_an_assertion or any(c.fails and c.check.stats and c.check.stats.total == 1 for c in base.checks)


def _shares_its_number(own: Measured, other: Measured) -> bool:
    """Returns whether one number limits both scores. The two limits of one score may share theirs."""
    is_its_other_side = (own.name, own.label) == (other.name, other.label) and own.limits.sides != other.limits.sides
    return own.score.number is not None and own.score.number == other.score.number and not is_its_other_side


def _is_worse(value: float, on_base: float, limits: Limits, track: Track) -> bool:
    """Returns whether a value misses the limits by clearly more than the base's does."""
    if not math.isfinite(value) or not math.isfinite(on_base):
        return math.isfinite(on_base) or math.isfinite(value)
    miss, base_miss = -limits.margin(value), -limits.margin(on_base)
    if not (noise := track.noise):
        return miss > _WORSE_MISS * base_miss
    return miss > base_miss + NOISE_SIGMAS * noise.std or noise.sigmas(value) > NOISE_SIGMAS >= noise.sigmas(on_base)


def _what_it_covers(track: Track, value: float, old: Limits, new: Limits) -> tuple[Cause | None, list[Reason], str]:
    """Returns what a more lenient limit excuses. The history decides, since noise lets most runs meet the old limit."""
    if not math.isfinite(value):
        return FailureCause.of(Reason.NONFINITE, "")
    cause, reasons, why = track.cause(value, old)
    meets_old = old.margin(value) > 0
    if track.noise is None or (meets_old and reasons == [Reason.SCORE_DROP]):
        return (None, [], "The old limit still passes.") if meets_old else (cause, reasons, why)
    if cause is Cause.NOISE and is_wider_than_noise(track.noise, old, new):
        too_far = "The limit moves further than noise calls for."
        return (None, [], too_far) if meets_old else (Cause.UNVERIFIED, [Reason.OVERSIZED], f"{why} {too_far}")
    return cause, [] if cause is Cause.NOISE else reasons, why
