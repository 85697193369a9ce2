"""Decides whether the two sides compute the same thing in float64, as a whole and at each mismatched element."""

import math
from typing import NamedTuple

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import (
    AGREE_RATIO,
    DELIBERATE_ROUNDING_ELEMENTS,
    DELIBERATE_ROUNDING_RATIO,
    DIFFER_RATIO,
    DIFFER_RATIO_IF_TRACED,
    ELEMENT_AGREE_RATIO,
    ESTIMATE_SAFETY_FACTOR,
    HUGE_VALUE,
    LAST_BIT_UNITS,
    MIN_LITERAL_DIGITS,
    SIDE_ERROR_LIMITS,
    SIGNIFICANT_SHARE,
)
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import ErrorNorm, elementwise_rms, norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_names import format_index
from tolbot.shadow.analysis.opaque import kernel_dtype
from tolbot.shadow.analysis.same_model import run_same_model
from tolbot.tensors.dtypes import bits


class _Mismatch(NamedTuple):
    """The gap between the float64 results, and the expected rounding error, over all elements or at one."""

    gap: float
    expected_error: float
    # The gap is large enough to call a bug, and not just inconclusive.
    is_clear: bool
    # The element's index, or empty for the tensors as a whole.
    place: str = ""


def agree(evidence: Evidence) -> bool:
    """Returns whether the float64 results agree, as a whole and at each mismatched element.

    They must be equal up to float64's own rounding if both sides run one model, or a quantizer counts as rounding.
    """
    gap = _gap(evidence)
    if norm_of(gap).within(_last_bits(evidence)) and not _beyond_last_bits(evidence, gap).any():
        return True  # No allowance is smaller, and estimating one takes several more runs.
    must_be_equal = evidence.is_unquantized or run_same_model(evidence)
    return (not must_be_equal or _are_equal(evidence)) and _agree_as_a_whole(evidence) and not _local_mismatch(evidence)


def disagreement(evidence: Evidence, fully_traced: bool) -> Verdict:
    """Returns the verdict on float64 results that disagree: `logic` if the gap is clear, else `unverified`.

    `fully_traced` says that no rounded value can have entered either side unseen, so a smaller gap is clear.
    """
    gap = norm_of(_gap(evidence))
    whole = _Mismatch(
        norm_of(_gap(evidence, digits=math.inf)).worst,
        evidence.expected_joint_error.plus(evidence.expected_float64_gap).worst,
        not gap.within(_allowance(evidence, DIFFER_RATIO_IF_TRACED if fully_traced else DIFFER_RATIO))
        or (run_same_model(evidence) and not gap.within(_float64_rounding(evidence).scaled(DIFFER_RATIO))),
    )
    local = None if whole.is_clear else _local_mismatch(evidence)
    mismatch = local if local and (local.is_clear or _agree_as_a_whole(evidence)) else whole
    first, second = (side.text for side in evidence.sides)
    by = f"{mismatch.gap:.2g} at {mismatch.place}" if mismatch.place else f"up to {mismatch.gap:.2g}"
    differ = f"{first} and {second} differ by {by} in float64 too"
    allowed = _allowance(evidence, AGREE_RATIO)
    if not gap.within(allowed) and norm_of(_gap(evidence, digits=1)).within(allowed):
        return because(Reason.FEW_DIGITS, f"{differ}, and the literal has too few digits to tell why")
    closer_in_test = (
        gap.rms > DELIBERATE_ROUNDING_RATIO * norm_of(evidence.minus(*evidence.real)).rms
        and evidence.real[0].numel() > DELIBERATE_ROUNDING_ELEMENTS
    )
    if closer_in_test and not run_same_model(evidence) and gap.within(_allowance(evidence, DIFFER_RATIO)):
        return because(
            Reason.ROUNDS_ON_PURPOSE, f"{differ}, far more than in the test itself. One may round on purpose"
        )
    message = f"{differ}, where rounding explains about {mismatch.expected_error:.2g}"
    if not mismatch.is_clear:
        return because(Reason.FAINT_DIFFERENCE, f"{message}. That may be an intended approximation or a subtle bug")
    if mismatch.gap < DIFFER_RATIO * mismatch.expected_error:
        message = f"{differ}. That is small next to their rounding error, but equivalent formulas would agree"
    why = "They compute different things, through a bug or an intended approximation"
    return because(Reason.TWINS_DIFFER, f"{message}. {why}")


def faint_gap(evidence: Evidence, share_of_rounding: float) -> float | None:
    """Returns the greatest gap between float64 results that `agree`, if it exceeds this smaller share of rounding."""
    gap = norm_of(_gap(evidence))
    return None if gap.within(_allowance(evidence, share_of_rounding)) else gap.worst


def _agree_as_a_whole(evidence: Evidence) -> bool:
    """Returns whether the gap is small next to both the expected rounding error and the failure itself.

    The second limit is for iterative solvers, whose expected rounding error can far exceed the real one.
    """
    gap, failure = norm_of(_gap(evidence)), norm_of(evidence.minus(*evidence.real))
    return gap.within(_allowance(evidence, AGREE_RATIO)) and gap.within(
        _allowance(evidence, 0).plus(failure.scaled(SIGNIFICANT_SHARE))
    )


def _are_equal(evidence: Evidence) -> bool:
    """Returns whether the float64 results are equal up to float64's own rounding."""
    gap = norm_of(_gap(evidence))
    return gap.within(_last_bits(evidence)) or gap.within(_float64_rounding(evidence))


def _float64_rounding(evidence: Evidence) -> ErrorNorm:
    """Estimates the rounding error of the float64 results, by scaling down that of the sides."""
    precision = min(bits(torch.float32), *(bits(side.working_dtype) for side in evidence.sides))
    return _allowance(evidence, ESTIMATE_SAFETY_FACTOR * 2.0 ** (precision - 53)).plus(
        _last_bits(evidence).scaled(ESTIMATE_SAFETY_FACTOR)
    )


def _local_mismatch(evidence: Evidence) -> _Mismatch | None:
    """Finds the mismatched element that would fail in float64 too by most, relative to its own rounding error.

    The rounding error of large elements must not excuse small ones.
    """
    gap = _gap(evidence)
    unexplained = (gap > evidence.limit) & _beyond_last_bits(evidence, gap) & evidence.failing
    if not unexplained.any():
        return None
    by_constants = sum((elementwise_rms(draws) for draws in evidence.float64_gap_draws), torch.zeros_like(gap))
    by_constants = (by_constants * ESTIMATE_SAFETY_FACTOR).clamp(
        max=evidence.expected_float64_gap.scaled(*SIDE_ERROR_LIMITS).worst
    )
    expected_error = evidence.expected_element_errors()
    times = ((gap - by_constants) / expected_error).masked_fill(~unexplained, 0).flatten()
    at = int(times.argmax())
    if times[at] <= ELEMENT_AGREE_RATIO:
        return None
    return _Mismatch(
        float(gap.flatten()[at]),
        float(expected_error.flatten()[at]),
        bool(times[at] > DIFFER_RATIO),
        format_index(at, gap.shape),
    )


def _gap(evidence: Evidence, digits: float = MIN_LITERAL_DIGITS) -> torch.Tensor:
    """Returns the float64 results' absolute difference, less the rounding of a literal of `digits` digits or more."""
    gap = evidence.minus(*(evidence.unfrozen_float64_results or evidence.float64_results)).abs()
    literal_error = sum(
        half for half, count in filter(None, map(evidence.literal_precision, (0, 1))) if count >= digits
    )
    return (gap - literal_error).clamp_(min=0)


def _allowance(evidence: Evidence, share_of_rounding: float) -> ErrorNorm:
    """Returns a share of the expected rounding error, plus the gap that equivalent formulas may have in float64."""
    float64_error = evidence.expected_float64_gap.scaled(*SIDE_ERROR_LIMITS)
    return evidence.expected_joint_error.scaled(share_of_rounding).plus(float64_error).plus(_last_bits(evidence))


def _last_bits(evidence: Evidence) -> ErrorNorm:
    """Returns the size of a result's last bits."""
    return norm_of(evidence.measured_part(evidence.float64_results[0])).scaled(_last_bits_share(evidence))


def _beyond_last_bits(evidence: Evidence, gap: torch.Tensor) -> torch.Tensor:
    """Returns where the gap exceeds the last bits of the largest element. A huge one counts only for itself."""
    sizes = evidence.measured_part(evidence.float64_results[0]).abs()
    return gap > sizes.clamp(min=min(norm_of(sizes).worst, HUGE_VALUE)) * _last_bits_share(evidence)


def _last_bits_share(evidence: Evidence) -> float:
    """Returns a value's last bits as a share of it: in float64, or in the dtype of a much wider opaque side."""
    return LAST_BIT_UNITS * 2.0 ** -min(bits(kernel_dtype(evidence.opaque(index), torch.float64)) for index in (0, 1))
