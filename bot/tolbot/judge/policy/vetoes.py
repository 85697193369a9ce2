"""The reasons to refuse a tolerance that a runner proposes for rounding, judging by that test alone."""

from collections.abc import Callable

from tolbot.judge.core.failures import cause_of
from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.judge.policy.offers import Veto
from tolbot.judge.policy.sensitivity import sensitivity_veto
from tolbot.model.causes import Cause
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.reasons import Reason
from tolbot.model.setting_values import Settings
from tolbot.numerics.criteria import criterion_of
from tolbot.numerics.sizing import is_purely_relative
from tolbot.numerics.thresholds import OVERSIZED_RATIO


def _by_the_runner(judged: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    """Passes on the runner's own veto, which is the diagnosis's first reason code."""
    return Veto(diagnosis.reason_codes[0]) if diagnosis.reason_codes else None


def _insensitive(judged: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    """Vetoes a tolerance under which the check would catch too little."""
    if diagnosis.withheld or not diagnosis.proposed:
        return None
    return sensitivity_veto(judged.check, diagnosis, diagnosis.proposed)


def _oversized(judged: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    """Vetoes a tolerance that is far larger than the measured errors need, or that uses another rule."""
    stats, proposed, before, criterion = (
        judged.check.stats,
        diagnosis.proposed,
        diagnosis.against,
        criterion_of(judged.check),
    )
    if not proposed or diagnosis.withheld:
        return None
    worst = max([(stats and criterion.error(stats)) or 0.0, *diagnosis.spread])
    old, new = (tolerance.fields().get(criterion.component, 0.0) for tolerance in (before, proposed))
    raised = [new] if new > old else []
    if stats and proposed.rtol > before.rtol and not is_purely_relative(judged.check, before):
        raised.append(proposed.rtol * stats.expected_rms)
    if proposed.same_rule(judged.tolerance) and max(raised, default=0.0) <= OVERSIZED_RATIO * worst:
        return None
    return Veto(Reason.OVERSIZED, f"No tolerance is suggested: {proposed} is far more than the measured errors need.")


def _metric_loss(judged: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    """Vetoes any tolerance if one of the test's metrics lost more than the `metric-loss` setting allows."""
    for metric in judged.test.metrics:
        if not metric.loss <= settings.metric_loss * (1 + 1e-9):
            change, allowed = f"{float(metric.baseline):g} to {float(metric.value):g}", settings.metric_loss * 100
            why = f"{metric.name} went from {change}, a loss above the {allowed:g}% that metric-loss allows."
            return Veto(Reason.METRIC_LOSS, why)
    return None


VETOES: tuple[Callable[[JudgedCheck, Diagnosis, Settings], Veto | None], ...] = (
    _by_the_runner,
    _insensitive,
    _oversized,
    _metric_loss,
)


def own_vetoes(judged: JudgedCheck, settings: Settings) -> tuple[Veto, ...]:
    """Returns the vetoes for a check whose cause is rounding, without regard to any other check."""
    diagnosis = judged.check.diagnosis
    if diagnosis is None:
        return (Veto(Reason.NOT_DIAGNOSED),)
    return tuple(filter(None, (veto(judged, diagnosis, settings) for veto in VETOES)))


def verified_cause(judged: JudgedCheck, settings: Settings) -> Cause:
    """Returns the check's cause, with `unverified` in place of rounding if anything vetoes a tolerance for it."""
    cause = cause_of(judged).cause
    return Cause.UNVERIFIED if cause.is_rounding and own_vetoes(judged, settings) else cause
