"""The findings about scores: one that misses its limit, and a limit that moved the lenient way."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from tolbot.judge.core.failures import FailureCause
from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.judge.coverage.coverage import by_target
from tolbot.judge.scores.history import Histories, history_after, scores_in
from tolbot.judge.scores.verdict import Track, is_wider_than_noise, limits_of, outward_move, record_cost
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding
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


class ScoreJudge:
    """Judges scores by the history in the default branch's results. A pull request's own could say anything."""

    def __init__(self, default_branch: Sequence[Results]) -> None:
        runs = by_target(default_branch)

        def histories(target: str) -> Histories:
            return history_after(runs.get(target, []))

        self._histories = cache(histories)

    def failure(self, judged: JudgedCheck, before: JudgedCheck | None) -> Finding:
        """Returns the finding for a check whose score misses its limit."""
        index, score = worst_score(judged)
        value, limits = float(score.value), limits_of(score, judged)
        track = Track.of(self._history(judged, before, index), limits)
        if math.isfinite(value):
            cause, reasons, why = track.cause(value, limits)
        else:
            cause, reasons, why = FailureCause.of(Reason.NONFINITE, "")
        message = f"`{score.name}` is {value:.6g}, and must be {limits}. {why}".strip()
        finding = _finding(judged, cause, message, reasons)
        finding.score = track.evidence(score, limits)
        if cause is Cause.NOISE and before and _limits_a_later_score(judged, before, index):
            finding.reasons.append(Reason.SHARED_BOUND)
            finding.message += " Its number also limits a score that the test didn't reach. Give it one of its own."
        if before and before.fails and before.check.scores:
            earlier_index, earlier = worst_score(before)
            finding.on_base = earlier_index == index and not _is_worse(value, float(earlier.value), limits, track)
            finding.message += "" if finding.on_base else f" It fails on the base too, with {float(earlier.value):.6g}."
        return finding

    def loosenings(self, judged: JudgedCheck, before: JudgedCheck) -> Iterator[Finding]:
        """Yields a finding for each limit of the check that is more lenient than on the base."""
        seen = set()
        for index, (score, earlier) in enumerate(zip(judged.check.scores, before.check.scores, strict=False)):
            old, new = limits_of(earlier, before), limits_of(score, judged)
            if judged.check.discarded or outward_move(old, new) <= 0:
                continue
            track = Track.of(self._history(judged, before, index), old)
            because, reasons, why = _what_it_covers(track, float(score.value), old, new)
            if (old, new, because) in seen:  # A loop.
                continue
            seen.add((old, new, because))
            message = f"The limit of `{score.name}` went from {old} to {new}, and it is {float(score.value):.6g}. {why}"
            finding = _finding(judged, Cause.LOOSENED, message, [Reason.LOOSENED, *reasons])
            finding.because, finding.previous_entry = because, before.entry
            finding.score = replace(track.evidence(score, new), previous=old)
            if track.noise and track.noise.std and not track.change:
                record_cost(finding.score, track.noise, old, new)
            yield finding

    def _history(self, judged: JudgedCheck, before: JudgedCheck | None, index: int) -> ScoreHistory | None:
        """Returns the history of one of a check's scores. It is under the base's names, if those differ."""
        histories = self._histories(judged.results.run.target)
        keys = (
            key
            for each in filter(None, (judged, before))
            for key in [key for check, _, key in scores_in(each.test) if check is each.check][index : index + 1]
        )
        return next((histories[key] for key in keys if key in histories), None)


def worst_score(judged: JudgedCheck) -> tuple[int, Score]:
    """Returns the check's score that is furthest outside its limits, with its index."""

    def margin(score: Score) -> float:
        value = float(score.value)
        return limits_of(score, judged).margin(value) if math.isfinite(value) else -math.inf

    return min(enumerate(judged.check.scores), key=lambda pair: margin(pair[1]))


def _finding(judged: JudgedCheck, cause: Cause, message: str, reasons: list[Reason]) -> Finding:
    return replace(judged.finding(cause, "", reasons=reasons), message=message, **_NOT_FOR_SCORES)


def _limits_a_later_score(judged: JudgedCheck, before: JudgedCheck, index: int) -> bool:
    """Returns whether, on the base, the score's number also sets the limit of one that this run stopped short of."""
    reached = sum(len(check.scores) for check in judged.test.checks)
    later = [score for _, score, _ in scores_in(before.test)][reached:]
    return any(
        own.number and other.number == own.number and (other.side == own.side or other.name != own.name)
        for own in before.check.scores[index : index + 1]
        for other in later
    )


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
