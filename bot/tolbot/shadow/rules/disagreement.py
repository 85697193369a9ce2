"""Rules for sides that are not shown to do the same mathematics."""

import torch

from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.replay import operands
from tolbot.shadow.replay.limits import BEYOND_CHANCE
from tolbot.shadow.rules import doubts, twins
from tolbot.shadow.rules.case import Case, follows_a_side
from tolbot.shadow.tape.ops import Kind
from tolbot.tensors.dtypes import bits, name_of


def no_twin(case: Case) -> Verdict | None:
    if follows_a_side(case.evidence):
        return None
    sources = (f"{case.text(index)} {case.source(index)}" for index in (0, 1))
    return because(Reason.NO_TWIN, f"{' and '.join(sources)}, so neither has a float64 twin")


def twins_differ(case: Case) -> Verdict | None:
    evidence = case.evidence
    if not case.apart:
        return None
    if evidence.free_twins is None:
        return doubts.flipped(case)
    if not evidence.minus(*evidence.free_twins).isfinite().all():
        return doubts.NO_FINITE_TWIN
    return _carried_rounding(case) or twins.disagreement(evidence)


def _carried_rounding(case: Case) -> Verdict | None:
    """A side in float64 is no twin if it was worked out from rounded results, as a sum of `.item()` values is."""
    evidence = case.evidence
    for index, side in enumerate(evidence.sides):
        # A number that Python worked out can pass for a literal.
        plain = not side.ref.size and all(evidence.kind(op) is Kind.DATA for op in side.ops)
        outside = plain or evidence.opaque(index)
        sources = operands.handed_out(case.recording, evidence.sides[1 - index]) if outside else []
        dtype = min((ref.dtype for ref in sources), key=bits, default=torch.float64)
        if sources and case.failure.worst <= BEYOND_CHANCE * 2.0 ** -bits(dtype) * evidence.scale(1 - index):
            found = f"{side.text} {case.source(index)}, and may carry the rounding of {name_of(dtype)} results"
            return because(Reason.CARRIED_ROUNDING, found)
    return None
