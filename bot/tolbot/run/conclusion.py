"""Combines a check's verdict and its sizing into the diagnosis that the results file stores."""

import math

from msgspec.structs import replace

from tolbot.judge.policy.sensitivity import sensitivity_veto
from tolbot.model.checks import Check
from tolbot.model.diagnosis import Diagnosis, ErrorAttribution
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.model.stats import Stats
from tolbot.numerics.criteria import RATIO_RULE, criterion_of
from tolbot.numerics.sizing import size_without_replays
from tolbot.protocol.verdict import Verdict, because
from tolbot.run.sampling import LARGEST_RATIO, Sampling

# As many as a results file holds.
_MAX_SPREAD = 256


def conclude(
    check: Check, against: Tolerance, verdict: Verdict, sampling: Sampling | None, seconds: float
) -> Diagnosis:
    """Returns the diagnosis of a check that fails the tolerance `against`.

    Without `sampling`, a tolerance is sized on the statistics of the run alone.
    """
    stats = sampling.samples[0].stats if sampling else check.stats
    attribution = {name: getattr(verdict, name) for name in ErrorAttribution.__struct_fields__}
    diagnosis = Diagnosis(
        cause=verdict.cause.traits.stored_as or verdict.cause,
        withheld=verdict.cause.is_rounding and verdict.reason is not None,
        reasons=[verdict.reason.value] if verdict.reason else [],
        explanation=verdict.explanation + _ratio_sentence(check.stats) + _mismatch_sentence(stats),
        against=against,
        seconds=round(seconds, 3),
        **attribution,
    )
    diagnosis.reference_rms = _finite(verdict.reference_rms)
    if not verdict.cause.traits.offer:
        return diagnosis
    if sampling is None:
        return replace(diagnosis, proposed=size_without_replays(check, against), inputs=1)
    _add_sizing(diagnosis, check, sampling)
    if verdict.cause.is_rounding:
        _add_veto(diagnosis, check, sampling)
    return diagnosis


def _add_sizing(diagnosis: Diagnosis, check: Check, sampling: Sampling) -> None:
    """Fills in the proposed tolerance, and the inputs on which it was sized and confirmed."""
    samples, criterion = sampling.samples, criterion_of(check)
    diagnosis.proposed, diagnosis.confirmed = sampling.proposal(), sampling.confirmed
    diagnosis.inputs, diagnosis.confirmations = sampling.input_counts
    diagnosis.failing_inputs = sum(not sample.check.passed for sample in samples)
    diagnosis.faintest = _finite(samples[0].measured_requirement.min_peak)
    cap = LARGEST_RATIO if criterion is RATIO_RULE else math.inf
    own, *others = (min(criterion.error(sample.stats) or 0.0, cap) for sample in samples)
    diagnosis.spread = [own, *(others if len(others) < _MAX_SPREAD else _evenly(others, _MAX_SPREAD - 1))]
    if len(samples) == 1 and sampling.confirmed:
        diagnosis.explanation += (
            " The tolerance was sized on the test's own input alone, since an operand doesn't change with the seed."
        )
    if check.mode == "emulated-tf32" and diagnosis.precision in ("TF32", None):
        diagnosis.explanation += " This TF32 is emulated on a CPU."


def _add_veto(diagnosis: Diagnosis, check: Check, sampling: Sampling) -> None:
    """Records why the proposed tolerance must not be suggested: it is unconfirmed, or would check too little.

    The judge decides again. The runner's veto is for a reporter of an earlier release, which takes it as given.
    """
    proposed = sampling.proposal()
    if Reason.UNSIZED in diagnosis.reasons:
        if veto := sensitivity_veto(sampling.samples[0].check, diagnosis, proposed):
            diagnosis.reasons.append(veto.reason.value)
            diagnosis.explanation = f"{veto.why} {diagnosis.explanation}"
    elif (check.governed or check.bound) and not sampling.confirmed:
        unconfirmed = because(Reason.UNCONFIRMED, f"{proposed} failed when tried")
        diagnosis.cause, diagnosis.reasons, diagnosis.withheld = unconfirmed.cause, [Reason.UNCONFIRMED.value], False
        diagnosis.explanation = f"{unconfirmed.explanation} {diagnosis.explanation}"
    elif not diagnosis.withheld and (veto := sensitivity_veto(sampling.samples[0].check, diagnosis, proposed)):
        diagnosis.withheld, diagnosis.reasons = True, [veto.reason.value]
        diagnosis.explanation = f"{veto.why} {diagnosis.explanation}"


def _evenly(values: list[float], count: int) -> list[float]:
    """Returns `count` of the values, evenly spread from the least to the greatest."""
    ordered = sorted(values)
    return [ordered[(len(ordered) - 1) * step // (count - 1)] for step in range(count)]


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _ratio_sentence(stats: Stats | None) -> str:
    """Says which multiplier would pass a check under the ratio rule. Empty for any other check."""
    if stats is None or (needed := RATIO_RULE.error(stats)) is None:
        return ""
    cosine = "" if stats.cosine is None else f", and the cosine similarity to float64 is {stats.cosine:.6f}"
    return f" The check needs multiplier {needed:.3g}{cosine}."


def _mismatch_sentence(stats: Stats | None) -> str:
    """Says where in the tensor the mismatched elements lie, if that is known."""
    if stats and stats.picture and stats.mismatched and stats.total > 1:
        return f" The {'mismatch is' if stats.mismatched == 1 else 'mismatched elements are'} {stats.picture.where}."
    return ""
