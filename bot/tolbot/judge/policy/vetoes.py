"""What speaks against a tolerance that a runner proposes for rounding, from that test alone."""

from collections.abc import Callable

from tolbot.judge.core.failures import cause_of
from tolbot.judge.core.outcomes import JudgedCheck
from tolbot.judge.policy.offers import Veto
from tolbot.judge.policy.sensitivity import lost_power
from tolbot.model.causes import Cause
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.reasons import Reason
from tolbot.model.setting_values import Settings
from tolbot.numerics.criteria import criterion_of
from tolbot.numerics.sizing import is_purely_relative
from tolbot.numerics.thresholds import OVERSIZED


def _by_the_runner(one: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    return Veto(diagnosis.codes[0]) if diagnosis.codes else None


def _powerless(one: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    if diagnosis.withheld or not diagnosis.proposed:
        return None
    return lost_power(one.check, diagnosis, diagnosis.proposed)


def _oversized(one: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    stats, proposed, before, criterion = one.check.stats, diagnosis.proposed, diagnosis.against, criterion_of(one.check)
    if not proposed or diagnosis.withheld:
        return None
    worst = max([(stats and criterion.error(stats)) or 0.0, *diagnosis.spread])
    old, new = (tolerance.fields().get(criterion.component, 0.0) for tolerance in (before, proposed))
    raised = [new] if new > old else []
    if stats and proposed.rtol > before.rtol and not is_purely_relative(one.check, before):
        raised.append(proposed.rtol * stats.expected_rms)
    if proposed.same_rule(one.tolerance) and max(raised, default=0.0) <= OVERSIZED * worst:
        return None
    return Veto(Reason.OVERSIZED, f"No tolerance is suggested: {proposed} is far more than the measured errors need.")


def _metric_loss(one: JudgedCheck, diagnosis: Diagnosis, settings: Settings) -> Veto | None:
    for metric in one.test.metrics:
        if not metric.loss <= settings.metric_loss * (1 + 1e-9):
            change, allowed = f"{float(metric.baseline):g} to {float(metric.value):g}", settings.metric_loss * 100
            why = f"{metric.name} went from {change}, a loss above the {allowed:g}% that metric-loss allows."
            return Veto(Reason.METRIC_LOSS, why)
    return None


VETOES: tuple[Callable[[JudgedCheck, Diagnosis, Settings], Veto | None], ...] = (
    _by_the_runner,
    _powerless,
    _oversized,
    _metric_loss,
)


def own_vetoes(one: JudgedCheck, settings: Settings) -> tuple[Veto, ...]:
    """For a check whose cause is rounding."""
    diagnosis = one.check.diagnosis
    if diagnosis is None:
        return (Veto(Reason.NOT_DIAGNOSED),)
    return tuple(filter(None, (veto(one, diagnosis, settings) for veto in VETOES)))


def vouched_cause(one: JudgedCheck, settings: Settings) -> Cause:
    """Rounding counts as such only where nothing speaks against a tolerance for it."""
    cause = cause_of(one).cause
    return Cause.UNVERIFIED if cause.is_rounding and own_vetoes(one, settings) else cause
