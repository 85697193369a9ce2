"""The rule for a formula that is mathematically right, but has far more error than its inputs make unavoidable.

One ratio decides, on either side: the formula's error over the unavoidable error. Patterns only choose the reason code
and the wording.
"""

from collections.abc import Callable

from msgspec.structs import replace

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import BETTER_FORMULA_RATIO, LONG_SUM_TERMS
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.dataflow import OpRole
from tolbot.shadow.analysis.op_names import format_amount
from tolbot.shadow.analysis.stability import ErrorRatio, Stability
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.downcasts import narrow_constant, stray_cast
from tolbot.shadow.rules.remedies import for_a_fault
from tolbot.tensors.dtypes import bits, name_of


def unstable_formula(case: Case) -> Verdict | None:
    """Flags a side whose error is far above the unavoidable error, and looks for a remedy."""
    for index in case.contributing_sides:
        stability = case.stability[index]
        if loss := stability.excessive_ratio():
            reason, why = _classify(case, stability, loss)
            if reason is Reason.UNSTABLE_FORMULA and (
                downcast := stray_cast(case, strict=True) or narrow_constant(case)
            ):
                return downcast
            where = "" if loss.weights is None else " in its small elements"
            message = (
                f"the error of {case.text(index)}{where} is {format_amount(loss.value)}× the unavoidable rounding "
                f"error for these inputs{why}"
            )
            if index == case.reference:
                message += ". The fix belongs in the reference"
            return replace(because(reason, message), remedy=for_a_fault(case, index, loss.weights))
    return None


def _classify(case: Case, stability: Stability, loss: ErrorRatio) -> tuple[Reason, str]:
    """Returns the reason code for an excessive error, and the words that follow the ratio in the message."""
    dtype = name_of(stability.dtype)

    def is_caused_by(narrow: Callable[[OpRole], bool]) -> bool:
        return stability.is_fixed_by_widening(narrow, loss.weights)

    if loss.may_be_inherent:
        return (
            Reason.LOSSY_FORMULA,
            ", though that may be inherent in an intermediate result that the code must compute",
        )
    if is_caused_by(_is_long_sum):
        sums = (
            (role.dtype, role.sum)
            for role in stability.dataflow.rounding_steps
            if role.dtype and role.sum and _is_long_sum(role)
        )
        held, total = min(sums, key=lambda pair: bits(pair[0]))
        return Reason.NARROW_SUM, f", since a sum is kept in {name_of(held)} over {total.additions:,} additions"
    if is_caused_by(lambda role: role.table) or is_caused_by(lambda role: role.position):
        return Reason.NARROW_POSITIONS, f", since positions, angles or constants are kept in {dtype}"
    if (less := stability.other_side_advantage(loss)) > BETTER_FORMULA_RATIO:
        return (
            Reason.CANCELLATION,
            f". In {dtype}, {case.text(1 - stability.index)} has {format_amount(less)}× less error",
        )
    return Reason.UNSTABLE_FORMULA, ", as when terms cancel or a step's dtype is too narrow"


def _is_long_sum(role: OpRole) -> bool:
    """Returns whether a step belongs to a running sum of many terms. A residual stream doesn't count."""
    return (
        role.running_sum is not None
        and not role.running_sum.has_feedback
        and role.running_sum.additions >= LONG_SUM_TERMS
    )
