"""A diagnosis is this list of rules. The first that answers gives the verdict."""

from collections.abc import Callable

from tolbot.protocol.verdict import Verdict
from tolbot.shadow.rules import disagreement, doubts, explaining, kernels, narrowing
from tolbot.shadow.rules.case import Case, follows_a_side

Rule = Callable[[Case], Verdict | None]

RULES: tuple[Rule, ...] = (
    disagreement.no_twin,
    kernels.broken_operator,
    disagreement.twins_differ,
    kernels.kernel_at_fault,
    kernels.coarse_kernel,
    narrowing.narrow_buffer,
    doubts.no_finite_twin,
    narrowing.stray_cast,
    narrowing.narrow_constant,
    narrowing.lost_integers,
    doubts.flipped_mask,
    doubts.overflow,
    doubts.unexplained_error,
)


def verdict_of(case: Case) -> Verdict:
    """Rounding is what is left when no rule objects."""
    verdict = next(filter(None, (rule(case) for rule in RULES)), None)
    if verdict is None:
        return explaining.rounding(case.evidence, case.naming, case.reference, case.opaque and case.opaque.side)
    return explaining.with_figures(verdict, case.evidence, case.reference) if follows_a_side(case.evidence) else verdict
