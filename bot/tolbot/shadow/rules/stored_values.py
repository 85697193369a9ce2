"""The rule for stored values that differ from the float64 result by about as much as a rounded run does."""

import math

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import ONE_SIDED_SIGMAS, ONE_SIDED_VALUES, SIDE_ERROR_LIMITS
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import elementwise_rms, norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_names import format_amount
from tolbot.shadow.analysis.opaque import OpaqueMeasurement
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.error_patterns import ErrorPatterns
from tolbot.tensors.dtypes import name_of

_MOST_VALUES_PRINTED = 32


def unlike_a_rounded_run(case: Case) -> Verdict | None:
    """Flags stored values whose error would leave an opaque kernel in doubt, or that all lie to one side."""
    if not case.stored or not (measured := case.stored.measured):
        return None
    evidence, index = case.evidence, case.stored.side
    error, dtype = norm_of(measured.error), evidence.sides[1 - index].working_dtype
    pattern = _one_sided(evidence, index, measured) or ErrorPatterns(evidence, index, dtype, measured).describe_first()
    if not pattern and error.within(measured.expected_error.scaled(*SIDE_ERROR_LIMITS)):
        return None
    qualifier = f"but {pattern}" if pattern else "which is too close to the limit to tell rounding from a bug"
    return because(
        Reason.STORED_IN_DOUBT,
        f"the stored values {case.text(index)} differ by up to {error.worst:.2g} from {case.text(1 - index)} run in "
        f"float64. That is {format_amount(error.ratio_to(measured.expected_error))}× the expected {name_of(dtype)} "
        f"rounding error, {qualifier}",
    )


def _one_sided(evidence: Evidence, index: int, measured: OpaqueMeasurement) -> str | None:
    """Looks for errors that all have one sign, or all have the sign of their value, as an offset or a factor gives."""
    truth = evidence.float64_results[1 - index]
    if truth.is_complex():
        return None
    # Rounding errs to either side of the true result, and of another rounded run.
    from_today = evidence.minus(evidence.real[index], evidence.real[1 - index]) * (measured.error != 0)
    sigmas = (measured.error / elementwise_rms(measured.draws)).nan_to_num(0.0, 0.0, 0.0)
    for signs, words in ((1, ("above", "below")), (truth.sign(), ("further from zero than", "closer to zero than"))):
        for errors in (measured.error * signs, from_today * signs):
            above, below = int((errors > 0).sum()), int((errors < 0).sum())
            is_far = abs(float((sigmas * signs).sum())) > ONE_SIDED_SIGMAS * math.sqrt(above + below)
            if not (above and below) and above + below >= (2 if is_far else ONE_SIDED_VALUES):
                return f"they all lie {words[not above]} the computed ones"
    return None


def describe_current_values(case: Case) -> str:
    """Returns a sentence with the computed values, to as many digits as would pass the check if they were pasted."""
    assert case.stored
    values = case.evidence.real[1 - case.stored.side]
    if values.numel() > _MOST_VALUES_PRINTED or values.is_complex():
        return ""
    limit = case.evidence.limit.nan_to_num(0.0, 0.0).expand(values.shape)
    decimals = (-limit.log10()).ceil().clamp(4, 300) + 1

    def text(value: torch.Tensor, places: torch.Tensor) -> str:
        if not value.ndim:
            return repr(round(float(value), int(places)))
        return f"[{', '.join(map(text, value, places))}]"

    return f" Today's {'values are' if values.numel() > 1 else 'value is'} `{text(values, decimals)}`."
