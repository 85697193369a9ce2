"""A verdict is an account of the failure, clause by clause. Only a complete one is rounding."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.rules import disagreement, doubts, explaining, formulas, kernels, narrowing, tracing
from tolbot.shadow.rules.case import Case, follows_a_side

Rule = Callable[[Case], Verdict | None]

# The first rule that answers says where the account breaks off.
RULES: tuple[Rule, ...] = (
    # Each operand is traced back to its inputs. Nothing is accused before that.
    tracing.no_twin,
    tracing.no_form,
    tracing.two_origins,
    # Each operator is sound, and the sides do the same mathematics.
    kernels.broken_operator,
    tracing.own_inputs,
    disagreement.twins_differ,
    kernels.kernel_at_fault,
    tracing.unseen_rank,
    kernels.coarse_kernel,
    narrowing.narrow_buffer,
    doubts.no_finite_twin,
    # Neither side loses far more than its problem demands, and no narrow step sets its own allowance.
    formulas.unstable_formula,
    narrowing.spare_codes,
    narrowing.stray_cast,
    narrowing.narrow_constant,
    narrowing.lost_integers,
    # The float64 result, with the expected rounding, explains each real operand.
    doubts.flipped_mask,
    doubts.overflow,
    doubts.unexplained_error,
)

# Failures other than unstable formulas that a wider dtype on some line would mend.
_OF_PRECISION = {None, Reason.STRAY_CAST, Reason.NARROW_CONSTANT, Reason.LOST_INTEGERS, Reason.OVERFLOW}


def verdict_of(case: Case) -> Verdict:
    evidence = case.evidence
    verdict = next(filter(None, (rule(case) for rule in RULES)), None)
    if verdict is None or verdict.cause.is_rounding:
        plain = explaining.rounding(evidence, case.naming, case.reference, case.opaque and case.opaque.side)
        if verdict:
            explanation = f"{verdict.explanation} {plain.explanation}"
            plain = replace(plain, reason=verdict.reason, explanation=explanation, remedy=verdict.remedy)
        verdict = plain
    elif follows_a_side(evidence):
        verdict = explaining.with_figures(verdict, evidence, case.reference)
    verdict = replace(verdict, explanation=verdict.explanation + kernels.what_is_opaque(case, verdict))
    verdict.max_abs = case.failure.worst if math.isfinite(case.failure.worst) else 0.0
    return formulas.with_remedy(verdict, case) if verdict.reason in _OF_PRECISION else verdict
