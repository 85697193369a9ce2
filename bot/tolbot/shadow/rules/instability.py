"""The rule for a formula that does the right mathematics, but loses far more than the problem demands.

One ratio decides, on either side: the formula's error over the unavoidable error. Patterns only choose the words.
"""

from collections.abc import Callable

from msgspec.structs import replace

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import LONG_SUM, WITNESS
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.dataflow import OpRole
from tolbot.shadow.analysis.op_names import amount
from tolbot.shadow.analysis.remedy import RemedySearch
from tolbot.shadow.analysis.stability import Loss, Stability
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.downcasts import dtype_before_final_casts, narrow_constant, stray_cast
from tolbot.tensors.dtypes import bits, name_of


def unstable_formula(case: Case) -> Verdict | None:
    for index in case.at_issue:
        stability = case.stability[index]
        if loss := stability.excessive_loss():
            reason, why = _explained(case, stability, loss)
            if reason is Reason.UNSTABLE_FORMULA and (slip := stray_cast(case) or narrow_constant(case)):
                return slip
            where = "" if loss.weights is None else " in its small elements"
            found = f"{case.text(index)} errs {amount(loss.times)}× as much{where} as the problem demands{why}"
            if index == case.reference:
                found += ". It is the reference, so the fix is to the reference"
            return replace(because(reason, found), remedy=_search(case, index).for_a_fault(case.naming.relative))
    return None


def _explained(case: Case, stability: Stability, loss: Loss) -> tuple[Reason, str]:
    """Returns the reason code, and the words that go on from the ratio."""
    dtype = name_of(stability.dtype)

    def is_owed_to(narrow: Callable[[OpRole], bool]) -> bool:
        return stability.is_mended_by(narrow, loss.weights)

    if loss.may_be_inherent:
        return (
            Reason.LOSSY_FORMULA,
            ", unless what it builds on the way is itself the problem",
        )
    if is_owed_to(_is_long_sum):
        sums = (
            (role.dtype, role.sum) for role in stability.roles.own if role.dtype and role.sum and _is_long_sum(role)
        )
        held, total = min(sums, key=lambda pair: bits(pair[0]))
        return Reason.NARROW_SUM, f", since it keeps a sum in {name_of(held)} over {total.turns:,} additions"
    if is_owed_to(lambda role: role.table) or is_owed_to(lambda role: role.position):
        return Reason.NARROW_POSITIONS, f", since it holds positions, angles or constants in {dtype}"
    if (less := stability.witness(loss)) > WITNESS:
        return Reason.CANCELLATION, f". In {dtype}, {case.text(1 - stability.index)} would err {amount(less)}× less"
    return Reason.UNSTABLE_FORMULA, ", as when terms cancel or a step is too narrow"


def _is_long_sum(role: OpRole) -> bool:
    return role.running is not None and not role.running.carried and role.running.turns >= LONG_SUM


def with_remedy(verdict: Verdict, case: Case) -> Verdict:
    """Adds the lines that, run wider, would mend a slip or plain rounding."""
    if case.evidence.is_unquantized:  # No dtype mends a quantizer's steps.
        return verdict
    # For plain rounding, `advice` already speaks of the reference.
    for index in (index for index in case.at_issue if verdict.reason or index != case.reference):
        search = _search(case, index)
        if remedy := (search.for_a_fault if verdict.reason else search.for_rounding)(case.naming.relative):
            return replace(verdict, remedy=remedy)
    return verdict


def _search(case: Case, index: int) -> RemedySearch:
    result = dtype_before_final_casts(case.evidence.sides[index], case.test_code)
    return RemedySearch(case.stability[index], result, case.overshoot)
