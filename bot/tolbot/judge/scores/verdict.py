"""Decides from a score's history whether a value that misses its limit is noise, and which limit noise calls for."""

import math
from typing import NamedTuple

from tolbot.judge.core.failures import FailureCause
from tolbot.model.reasons import Reason
from tolbot.model.scores import Limits, PastValue, Score, ScoreEvidence, ScoreHistory
from tolbot.numerics.history import MIN_HISTORY, NOISE_SIGMAS, SLIDE_SIGMAS, Change, Noise, change_in, noise_of

_SOURCE = "`tolbot run --base` carries it from run to run, as the workflows of `tolbot init --update` do."


class Track(NamedTuple):
    """A score's values on the default branch. `noise` is None while there are too few."""

    values: list[PastValue]
    noise: Noise | None
    change: Change | None

    @classmethod
    def of(cls, history: ScoreHistory | None, limits: Limits) -> "Track":
        if history is None or len(history.values) < MIN_HISTORY:
            return cls(history.values if history else [], None, None)
        noise = noise_of(history.values)
        # An earlier mean that was further inside the limits shows a slide that was excused a step at a time.
        slides = (
            Change(earlier.value, noise.mean, earlier.commit, "slide")
            for earlier, limit in zip(history.extreme_means or (), (limits.high, limits.low), strict=False)
            if limit is not None and noise.sigmas(earlier.value) > SLIDE_SIGMAS
        )
        return cls(history.values, noise, change_in(history.values) or next(slides, None))

    def evidence(self, score: Score, limits: Limits) -> ScoreEvidence:
        evidence = ScoreEvidence(value=score.value, limits=limits, history=self.values)
        if self.noise:
            evidence.mean, evidence.std = self.noise.mean, self.noise.std
        evidence.step = self.change.commit if self.change and self.change.kind == "step" else None
        return evidence

    def cause(self, value: float, limits: Limits) -> FailureCause:
        """Returns why the value misses these limits, or would: noise, a drift, or too short a history to tell."""
        noise, change = self.noise, self.change
        if noise is None:
            has = f"{len(self.values)} of the {MIN_HISTORY} values that it takes to tell noise from a drop"
            return FailureCause.of(Reason.SHORT_HISTORY, f"Its history on the default branch has {has}. {_SOURCE}")
        if change and change.kind == "levels":
            levels = f"jumps between {change.before:.4g} and {change.after:.4g}, as with a bug that comes and goes"
            return FailureCause.of(Reason.TWO_LEVELS, f"On the default branch it {levels}.")
        if change:
            move, commit = f"from {change.before:.4g} to {change.after:.4g}", (change.commit or "")[:7]
            if change.kind == "step":
                where = f", first at commit {commit}" if commit else ""
                return FailureCause.of(Reason.SCORE_STEP, f"On the default branch it stepped {move}{where}.")
            where = f" since commit {commit}" if commit else ""
            return FailureCause.of(Reason.SCORE_SLIDE, f"On the default branch it has slid {move}{where}.")
        if not noise.std and value != noise.mean:
            return FailureCause.of(Reason.SCORE_DROP, f"On the default branch it is nearly always {noise.mean:.6g}.")
        away = f"{noise.sigmas(value):.1f} standard deviations from its mean on the default branch"
        if noise.sigmas(value) > NOISE_SIGMAS:
            return FailureCause.of(Reason.SCORE_DROP, f"It is {away}, which is more than noise.")
        if limits.margin(noise.mean) < 0 or not noise.std:
            return FailureCause.of(Reason.MEAN_MISSES, "Its mean on the default branch misses the limit too.")
        return FailureCause.of(Reason.NOISE, f"It is {away}, which is within the noise.")


def shortfall(noise: Noise, limits: Limits) -> float:
    """Returns how far the nearer limit must move outward for noise to pass."""
    return NOISE_SIGMAS * noise.std - limits.margin(noise.mean)


def is_wider_than_noise(noise: Noise, old: Limits, new: Limits) -> bool:
    """Returns whether a limit moved further than noise calls for, allowing for a round number and a newer history."""
    enough = max(shortfall(noise, old), 0.0) + noise.std
    return shortfall(noise, old) < -noise.std / 2 or outward_move(old, new) > enough


def outward_move(old: Limits, new: Limits) -> float:
    """Returns how far a limit moved the lenient way: the further of the two, and infinity for one that is gone."""
    moves = [
        math.inf if now is None else 0.0 if math.isclose(now, was, rel_tol=1e-12) else sign * (now - was)
        for was, now, sign in ((old.low, new.low, -1), (old.high, new.high, 1))
        if was is not None
    ]
    return max(moves)


def moved_outward(limits: Limits, distance: float) -> Limits:
    low, high = limits.low, limits.high
    return Limits(None if low is None else low - distance, None if high is None else high + distance)


def record_cost(evidence: ScoreEvidence, noise: Noise, old: Limits, new: Limits) -> None:
    """Records how often noise alone fails a run under each pair of limits, and what the new ones still catch."""

    def distances(limits: Limits) -> list[float]:
        sides = (limits.low, -1), (limits.high, 1)
        return [sign * (limit - noise.mean) for limit, sign in sides if limit is not None]

    before, after = (sum(map(noise.share_beyond, distances(limits))) for limits in (old, new))
    evidence.false_alarms, evidence.smallest_drop = (before, after), noise.drop_caught(distances(new)[0])
