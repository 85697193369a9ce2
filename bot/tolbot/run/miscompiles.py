"""Adds the outcome of a search for a compiler fallback to a verdict."""

from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.reasons import Reason
from tolbot.numerics.criteria import RATIO_RULE
from tolbot.numerics.thresholds import FALLBACK_ERROR_REDUCTION
from tolbot.protocol.replays import Replay, ReplayError
from tolbot.protocol.verdict import Verdict


def may_be_miscompiled(verdict: Verdict | None) -> bool:
    """Returns whether a compiler bug could explain the failure. An exact or non-finite check has no verdict."""
    return verdict is None or (verdict.cause.traits.diagnosed and not verdict.cause.is_rounding)


def with_fallback(check: Check, verdict: Verdict | None, search: Replay | ReplayError) -> Verdict | None:
    """Returns the verdict with the fallback that fixes this check, or with a note that the search didn't finish."""
    if isinstance(search, ReplayError):
        stopped = f"The search for a compiler fallback did not finish: {search}."
        return verdict and replace(verdict, advice=" ".join(filter(None, (verdict.advice, stopped))))
    fallback = search.fallback
    if fallback is None or check.key not in fallback.fixed_checks:
        return verdict
    message = f"The fault is in {fallback.fault}: with a fallback to eager kernels there, a rerun passes."
    if verdict is None:
        reason = Reason.EXACT if check.exact else Reason.NONFINITE
        verdict = Verdict(cause=reason.cause, reason=reason, explanation="")
    elif verdict.cause is Cause.UNVERIFIED and _error_dropped(check, search):
        verdict = replace(
            verdict, cause=Cause.EXCESS, reason=Reason.MISCOMPILED, explanation="More error than rounding explains."
        )
    return replace(
        verdict,
        operator=fallback.names[0],
        location=None,
        advice=f"{message} Keep the tolerance, and before compiling run {fallback.setting}.",
        fallbacks=fallback.names,
    )


def _error_dropped(check: Check, search: Replay) -> bool:
    """Returns whether the fallback reduced the error against float64 by a large factor.

    Only the ratio rule measures against float64. Elsewhere a fallback also removes harmless differences.
    """
    with_eager = next((other.stats for other in search.result.checks if other.key == check.key), None)
    before, after = (RATIO_RULE.error(stats) if stats else None for stats in (check.stats, with_eager))
    return before is not None and after is not None and before > FALLBACK_ERROR_REDUCTION * max(after, 1.0)
