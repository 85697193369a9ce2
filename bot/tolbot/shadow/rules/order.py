"""A diagnosis is this list of rules. The first that answers gives the verdict."""

from collections.abc import Callable

from msgspec.structs import replace

from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.rules import disagreement, doubts, explaining, formulas, kernels, narrowing
from tolbot.shadow.rules.case import Case, follows_a_side

Rule = Callable[[Case], Verdict | None]

RULES: tuple[Rule, ...] = (
    disagreement.no_twin,
    disagreement.no_form,
    kernels.broken_operator,
    disagreement.twins_differ,
    kernels.kernel_at_fault,
    kernels.coarse_kernel,
    narrowing.narrow_buffer,
    doubts.no_finite_twin,
    formulas.narrow_sum,
    formulas.narrow_positions,
    formulas.cancellation,
    narrowing.spare_codes,
    narrowing.stray_cast,
    narrowing.narrow_constant,
    narrowing.lost_integers,
    doubts.flipped_mask,
    doubts.overflow,
    doubts.unexplained_error,
    formulas.lossy_formula,
)

# Failures that a wider dtype on some line would mend.
_OF_PRECISION = {
    *(None, Reason.NARROW_SUM, Reason.NARROW_POSITIONS, Reason.CANCELLATION, Reason.LOSSY_FORMULA),
    *(Reason.STRAY_CAST, Reason.NARROW_CONSTANT, Reason.LOST_INTEGERS, Reason.OVERFLOW),
}


def verdict_of(case: Case) -> Verdict:
    """Rounding is what is left when no rule objects."""
    evidence = case.evidence
    verdict = next(filter(None, (rule(case) for rule in RULES)), None)
    if verdict is None or verdict.cause.is_rounding:
        plain = explaining.rounding(evidence, case.naming, case.reference, case.opaque and case.opaque.side)
        if verdict:
            plain = replace(plain, reason=verdict.reason, explanation=f"{verdict.explanation} {plain.explanation}")
        verdict = plain
    elif follows_a_side(evidence):
        verdict = explaining.with_figures(verdict, evidence, case.reference)
    verdict = replace(verdict, explanation=verdict.explanation + case.why_opaque(0) + case.why_opaque(1))
    return formulas.with_remedy(verdict, case) if verdict.reason in _OF_PRECISION else verdict
