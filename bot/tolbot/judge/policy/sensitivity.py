"""Decides whether a check can still catch a fault under a wider tolerance."""

from tolbot.judge.policy.offers import Veto
from tolbot.model.checks import Check
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import BOUND, ELEMENTWISE, cost_of, criterion_of, share_allowed
from tolbot.numerics.scales import ANGLE, BEYOND_RTOL, COSINE, describe_tolerance, scale_of
from tolbot.numerics.sizing import is_purely_relative
from tolbot.numerics.thresholds import MAX_TOLERANCE_SHARE, NO_CANDIDATE_ERROR_SHARE, ZERO_REFERENCE_MAGNITUDE


def sensitivity_veto(check: Check, diagnosis: Diagnosis, proposed: Tolerance) -> Veto | None:
    """Returns a veto if the check would catch too little under the proposed tolerance."""
    stats, before, criterion = check.stats, diagnosis.against, criterion_of(check)
    if stats and check.bound and (veto := _bound_sensitivity_veto(check, stats, diagnosis, proposed)):
        return veto
    if stats is None or stats.scale or diagnosis.true_result_is_zero:
        return None
    if diagnosis.faintest is not None and criterion is ELEMENTWISE:
        blind = criterion.allowed(stats, proposed, diagnosis.faintest) >= diagnosis.faintest
    else:
        blind = newly_blind(stats, before, proposed)
    if blind:
        return _veto(Reason.ZEROS_PASS, f"with {proposed}, an all-zero output would pass")
    rms = diagnosis.reference_rms or stats.expected_rms
    if rms and (share := criterion.allowed(stats, proposed, rms) / rms) > MAX_TOLERANCE_SHARE:
        why = f"{proposed} is {share:.2g} of the reference's RMS, so the check would catch little"
        return _veto(Reason.TOO_WIDE, why)
    if proposed.atol and is_purely_relative(check, before, varied=diagnosis.inputs > 1):
        return _veto(
            Reason.NO_LONGER_RELATIVE, f"the check is purely relative, and {proposed} would hide its small values"
        )
    return None


def _bound_sensitivity_veto(check: Check, stats: Stats, diagnosis: Diagnosis, proposed: Tolerance) -> Veto | None:
    """Returns a veto if a bound written by hand would catch too little under the proposed limit.

    It judges by the bound's scale, and by the measured errors, which need no unit: they may grow as far as the limit
    lets them.
    """
    shares = [share_allowed(stats, proposed) or 0.0]
    errors = (diagnosis.actual_error or 0.0) + (diagnosis.reference_error or 0.0)
    proportional = criterion_of(check) is BOUND and scale_of(stats) not in (COSINE, ANGLE)
    if proportional and stats.max_abs and diagnosis.reference_rms and not diagnosis.true_result_is_zero:
        unit = 1.0 if scale_of(stats) is BEYOND_RTOL else errors / stats.max_abs
        shares.append(proposed.atol * unit / diagnosis.reference_rms)
    share, limit = max(shares), describe_tolerance(proposed, stats)
    if share >= 1:
        return _veto(Reason.ZEROS_PASS, f"with {limit}, an all-zero output would pass")
    if share > MAX_TOLERANCE_SHARE:
        why = f"{limit} allows {share:.2g} of the reference's RMS, so the check would catch little"
        return _veto(Reason.TOO_WIDE, why)
    return None


def is_as_large_as_the_values(check: Check) -> bool:
    """Returns whether the error is so large that a tolerance for it would pass nearly any result."""
    stats, diagnosis, scale = check.stats, check.diagnosis, scale_of(check.stats)
    if stats is None:
        return False
    if scale and scale.relative:
        share = scale.relative(stats.max_abs)
    elif size := stats.expected_max or stats.zeros_error:
        share = stats.max_abs / size
    elif diagnosis and diagnosis.reference_rms and not diagnosis.true_result_is_zero:
        # A bound's error metric may be a sum or a square. The errors that a replay measured are in the values' unit.
        share = max(diagnosis.actual_error or 0.0, diagnosis.reference_error or 0.0) / diagnosis.reference_rms
    else:
        share = stats.max_abs / ZERO_REFERENCE_MAGNITUDE
    return share >= NO_CANDIDATE_ERROR_SHARE


def newly_blind(stats: Stats | None, before: Tolerance, after: Tolerance) -> bool:
    """Returns whether an all-zero output passes under `after`, but not under `before`."""
    if stats is None:
        return False
    old, new = (cost_of(stats, tolerance).zeros_pass for tolerance in (before, after))
    return new and not old


def why_too_wide(stats: Stats | None, before: Tolerance, after: Tolerance) -> str | None:
    """Returns why a check that could catch something under `before` hardly can under `after`, or None."""
    if newly_blind(stats, before, after):
        return "An all-zero output would now pass."
    old, new = (_share_of_rms(stats, tolerance) if stats else 0.0 for tolerance in (before, after))
    if old <= MAX_TOLERANCE_SHARE < new:
        return f"That is {new:.2g} of the reference's RMS, so the check now catches little."
    return None


def _share_of_rms(stats: Stats, tolerance: Tolerance) -> float:
    """Returns the error that the tolerance allows, as a share of the reference's RMS."""
    if rms := stats.expected_rms:
        return criterion_of(tolerance).allowed(stats, tolerance, rms) / rms
    return share_allowed(stats, tolerance) or 0.0


def _veto(reason: Reason, why: str) -> Veto:
    return Veto(reason, f"No tolerance is suggested: {why}.")
