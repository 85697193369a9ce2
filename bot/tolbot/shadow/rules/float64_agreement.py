"""Whether the two sides compute the same thing in float64, as a whole and at each element that fails."""

import math
from typing import NamedTuple

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import (
    AGREE,
    AGREE_LOCALLY,
    BEYOND_CHANCE,
    DIFFER,
    DIFFER_IF_FOLLOWED,
    ENOUGH_DIGITS,
    ENOUGH_TO_TELL,
    EXPLAINED,
    LAST_BITS,
    MATTERS,
    ROUNDS_ON_PURPOSE,
)
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import ErrorNorm, norm_of, spread
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.op_names import element
from tolbot.shadow.analysis.opaque import kernel_dtype
from tolbot.shadow.analysis.same_model import run_one_model
from tolbot.tensors.dtypes import bits


class _Apart(NamedTuple):
    """How far the twins differ, and what rounding explains, over all elements or at one."""

    gap: float
    noise: float
    clearly: bool
    place: str = ""


def agree(evidence: Evidence) -> bool:
    must_be_equal = evidence.is_unquantized or run_one_model(evidence)
    return (not must_be_equal or _are_equal(evidence)) and _agree_as_a_whole(evidence) and not _apart_locally(evidence)


def disagreement(evidence: Evidence, followed: bool) -> Verdict:
    """For twins that don't agree. Both sides are `followed` if no rounded value can have entered them unseen."""
    gap = norm_of(_gap(evidence))
    whole = _Apart(
        norm_of(_gap(evidence, digits=math.inf)).worst,
        evidence.joint_noise.plus(evidence.twin_noise).worst,
        not gap.within(_allowance(evidence, DIFFER_IF_FOLLOWED if followed else DIFFER))
        or (run_one_model(evidence) and not gap.within(_last_of_float64(evidence).scaled(DIFFER))),
    )
    local = None if whole.clearly else _apart_locally(evidence)
    apart = local if local and (local.clearly or _agree_as_a_whole(evidence)) else whole
    first, second = (side.text for side in evidence.sides)
    by = f"{apart.gap:.2g} at {apart.place}" if apart.place else f"up to {apart.gap:.2g}"
    differ = f"{first} and {second} differ by {by} in float64 too"
    allowed = _allowance(evidence, AGREE)
    if not gap.within(allowed) and norm_of(_gap(evidence, digits=1)).within(allowed):
        return because(Reason.FEW_DIGITS, f"{differ}, and the literal has too few digits to tell why")
    closer = (
        gap.rms > ROUNDS_ON_PURPOSE * norm_of(evidence.minus(*evidence.real)).rms
        and evidence.real[0].numel() > ENOUGH_TO_TELL
    )
    if closer and not run_one_model(evidence) and gap.within(_allowance(evidence, DIFFER)):
        return because(Reason.ROUNDS_ON_PURPOSE, f"{differ}, far more than they really do. One may round on purpose")
    found = f"{differ}, where rounding explains about {apart.noise:.2g}"
    if not apart.clearly:
        return because(Reason.FAINT_DIFFERENCE, f"{found}. That may be an intended approximation or a faint bug")
    if apart.gap < DIFFER * apart.noise:
        found = f"{differ}. That is small beside their rounding, but the same mathematics would leave no gap"
    why = "They compute different things, through a bug or an intended approximation"
    return because(Reason.TWINS_DIFFER, f"{found}. {why}")


def _agree_as_a_whole(evidence: Evidence) -> bool:
    """Through an iterative solver the yardstick can far exceed the real error, so the failure sets a limit too."""
    gap, failure = norm_of(_gap(evidence)), norm_of(evidence.minus(*evidence.real))
    return gap.within(_allowance(evidence, AGREE)) and gap.within(_allowance(evidence, 0).plus(failure.scaled(MATTERS)))


def _are_equal(evidence: Evidence) -> bool:
    gap = norm_of(_gap(evidence))
    return gap.within(_last_bits(evidence)) or gap.within(_last_of_float64(evidence))


def _last_of_float64(evidence: Evidence) -> ErrorNorm:
    """The twins' own rounding, from that of the sides."""
    precision = min(bits(torch.float32), *(bits(side.working_dtype) for side in evidence.sides))
    return _allowance(evidence, BEYOND_CHANCE * 2.0 ** (precision - 53)).plus(
        _last_bits(evidence).scaled(BEYOND_CHANCE)
    )


def _apart_locally(evidence: Evidence) -> _Apart | None:
    """The rounding of large elements must not excuse small ones that would fail the check in float64 too."""
    gap = _gap(evidence)
    unexplained = (gap > evidence.limit) & (gap > _last_bits(evidence).worst) & evidence.failing
    if not unexplained.any():
        return None
    loose = sum((spread(draws) for draws in evidence.twin_draws), torch.zeros_like(gap))
    loose = (loose * BEYOND_CHANCE).clamp(max=evidence.twin_noise.scaled(*EXPLAINED).worst)
    noise = evidence.local_noise()
    times = ((gap - loose) / noise).masked_fill(~unexplained, 0).flatten()
    at = int(times.argmax())
    if times[at] <= AGREE_LOCALLY:
        return None
    return _Apart(
        float(gap.flatten()[at]), float(noise.flatten()[at]), bool(times[at] > DIFFER), element(at, gap.shape)
    )


def _gap(evidence: Evidence, digits: float = ENOUGH_DIGITS) -> torch.Tensor:
    """How far the twins lie apart, beyond the last digit of a literal that has at least this many."""
    gap = evidence.minus(*(evidence.free_twins or evidence.twins)).abs()
    typed = sum(half for half, count in filter(None, map(evidence.literal, (0, 1))) if count >= digits)
    return (gap - typed).clamp_(min=0)


def _allowance(evidence: Evidence, share_of_rounding: float) -> ErrorNorm:
    twin_noise = evidence.twin_noise.scaled(*EXPLAINED)
    return evidence.joint_noise.scaled(share_of_rounding).plus(twin_noise).plus(_last_bits(evidence))


def _last_bits(evidence: Evidence) -> ErrorNorm:
    """Of float64, or of an opaque side that serves as its own twin."""
    precision = min(bits(kernel_dtype(evidence.opaque(index), torch.float64)) for index in (0, 1))
    return norm_of(evidence.minus(evidence.twins[0], torch.zeros(()))).scaled(LAST_BITS * 2.0**-precision)
