"""The rules in the order in which they apply. A failure is plain rounding only if none of them objects."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.rules import (
    downcasts,
    explanations,
    float64_mismatch,
    inconclusive,
    instability,
    kernels,
    remedies,
    stored_values,
    untraced,
)
from tolbot.shadow.rules.case import Case, has_float64_side

Rule = Callable[[Case], Verdict | None]

# The first rule to return a verdict decides. Each comment states the condition that the rules below it test.
RULES: tuple[Rule, ...] = (
    # Each operand is traced back to its inputs. Until then, no rule may report a bug.
    untraced.no_float64_result,
    untraced.no_float64_implementation,
    untraced.two_origins,
    # Each operator is sound, and the sides do the same mathematics.
    kernels.broken_operator,
    untraced.different_random_inputs,
    float64_mismatch.float64_results_differ,
    kernels.kernel_at_fault,
    stored_values.unlike_a_rounded_run,
    untraced.unseen_rank,
    kernels.device_graph,
    kernels.coarse_kernel,
    downcasts.narrow_buffer,
    inconclusive.nonfinite_in_float64,
    # Neither side's error is far above the unavoidable error, and no stray downcast inflates the expected error.
    instability.unstable_formula,
    downcasts.unused_quantizer_range,
    downcasts.stray_cast,
    downcasts.narrow_constant,
    downcasts.lost_integers,
    # The float64 result, with the expected rounding error, explains each real operand.
    inconclusive.flipped_mask,
    inconclusive.overflow,
    inconclusive.unexplained_error,
)

# Failures that a wider dtype on some line may fix. None is plain rounding. Unstable formulas bring their own remedy.
_FIXABLE_BY_WIDER_DTYPE = {None, Reason.STRAY_CAST, Reason.NARROW_CONSTANT, Reason.LOST_INTEGERS, Reason.OVERFLOW}


def objection_to(case: Case, excused: Reason | None = None) -> Verdict | None:
    """Returns the verdict of the first rule that objects for a reason that is not `excused`, if any does."""
    verdicts = filter(None, (rule(case) for rule in RULES))
    return next((verdict for verdict in verdicts if not excused or verdict.reason is not excused), None)


def verdict_of(case: Case) -> Verdict:
    """Applies the rules, then adds the error statistics, a note on opaque steps and any remedy to their verdict."""
    evidence = case.evidence
    verdict = objection_to(case)
    if verdict is None or verdict.cause.is_rounding:
        as_rounding = explanations.rounding_verdict(case)
        if case.stored:
            as_rounding.explanation += stored_values.describe_current_values(case)
        if verdict:
            explanation = f"{verdict.explanation} {as_rounding.explanation}"
            as_rounding = replace(as_rounding, reason=verdict.reason, explanation=explanation, remedy=verdict.remedy)
        verdict = as_rounding
    elif has_float64_side(evidence):
        verdict = explanations.with_error_statistics(verdict, evidence, case.reference)
    verdict = replace(verdict, explanation=verdict.explanation + kernels.describe_opaque_steps(case, verdict))
    verdict.max_abs = case.failure.worst if math.isfinite(case.failure.worst) else 0.0
    verdict.has_stored_operand = case.stored is not None
    return remedies.with_remedy(verdict, case) if verdict.reason in _FIXABLE_BY_WIDER_DTYPE else verdict
