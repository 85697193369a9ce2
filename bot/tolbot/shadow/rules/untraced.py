"""Rules for operands that can't be traced back to inputs that both sides share."""

from itertools import permutations

import torch

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import AGREE_RATIO, ESTIMATE_SAFETY_FACTOR
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import difference, norm_of
from tolbot.shadow.rules.case import Case, has_float64_side
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.kernels.gather import Gather
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.shadow.tape.ranks.collective_recorder import has_peers, is_from_another_rank
from tolbot.tensors.dtypes import widened


def no_float64_result(case: Case) -> Verdict | None:
    """Flags a comparison in which neither side can run in float64."""
    if has_float64_side(case.evidence):
        return None
    sources = (f"{case.text(index)} {case.describe_source(index)}" for index in (0, 1))
    return because(Reason.NO_TWIN, f"{' and '.join(sources)}, so neither can be run in float64")


def no_float64_implementation(case: Case) -> Verdict | None:
    """Flags a PyTorch operator that has no float64 implementation.

    Nothing is known of how such an operator rounds, so it is neither blamed nor verified.
    """
    for index in (0, 1):
        for op in case.evidence.opaque(index):
            if isinstance(op.kernel, AtenKernel) and case.evidence.checker.check(op).why_not:
                return case.blame(op, Reason.NO_TWIN, f"{case.text(index)} comes from {case.op_names.describe(op)}")
    return None


def two_origins(case: Case) -> Verdict | None:
    """Flags an imported value that matches two taped tensors bit for bit, if those differ in float64."""
    for index in (0, 1):
        for op in case.evidence.ops[index]:
            if isinstance(op.kernel, Gather) and op.kernel.other_origin:
                first, second = case.evidence.float64_results_of([op.outputs[0], op.kernel.other_origin])
                last_bits = norm_of(first.nan_to_num(0.0, 0.0, 0.0)).scaled(
                    ESTIMATE_SAFETY_FACTOR * torch.finfo(torch.float64).eps
                )
                allowed = (
                    norm_of(difference(widened(op.outputs[0].real), first)).scaled(AGREE_RATIO).at_least(last_bits)
                )
                if not norm_of(difference(first, second)).within(allowed):
                    message = f"{case.text(index)} has the exact values of two tensors that were exported from torch"
                    return because(Reason.TWO_ORIGINS, f"{message}, and those differ in float64")
    return None


def unseen_rank(case: Case) -> Verdict | None:
    """Flags a side that depends on another rank's unrecorded work.

    Its error may be within the expected rounding error, but nothing shows what the other ranks did. Among ranks, any
    opaque kernel may read from the others, as a custom all-reduce does, and a collective may have run at import. In a
    test that has started a process, any unseen write may be that process's, and so may values that look stored.
    """
    among_ranks, stored = has_peers(), case.stored
    has_children = among_ranks or case.recording.has_children
    opaque = [(index, op) for index in (0, 1) for op in case.evidence.opaque(index)]
    for index, op in opaque:
        if is_from_another_rank(op):
            message = f"{case.text(index)} depends on the work of another process, which was not recorded"
            return case.blame(op, Reason.UNSEEN_RANK, message)
    for index, op in opaque:
        if among_ranks or (has_children and not op.kernel):
            source = f"{case.text(index)} comes from {case.op_names.describe(op)}"
            return case.blame(op, Reason.UNSEEN_RANK, f"{source}, which may hold another process's unrecorded work")
    for side, other in permutations(case.evidence.sides) if among_ranks else ():
        if any(op.is_earlier_data for op in side.ops - other.ops):
            message = f"only {side.text} uses a tensor from before the test, which may hold another rank's work"
            return because(Reason.UNSEEN_RANK, message)
    if stored and has_children:
        is_typed_in = stored.in_source and all(op.kind is not Kind.OPAQUE for op in case.evidence.ops[stored.side])
        if not (among_ranks and is_typed_in):
            message = f"{case.text(stored.side)} may be the result of another process, which was not recorded"
            return because(Reason.UNSEEN_RANK, message)
    return None


def different_random_inputs(case: Case) -> Verdict | None:
    """Flags sides that start from different random numbers, and so differ in float64 whatever their code does."""
    draws = [next(filter(_is_random, ops), None) for ops in case.evidence.ops]
    if not case.differs_in_float64 or not all(draws):
        return None
    places = (f"{case.text(index)} from {case.op_names.describe(op)}" for index, op in enumerate(draws) if op)
    return because(Reason.OWN_INPUTS, f"the operands start from different random numbers: {', and '.join(places)}")


def _is_random(op: Op) -> bool:
    return op.kind is Kind.DATA and op.kernel is not None
