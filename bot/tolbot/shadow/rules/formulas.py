"""Rules for a formula that does the right mathematics, but loses far more than the problem demands."""

from collections.abc import Callable

from msgspec.structs import replace

from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.replay.limits import AGAINST_CONVENTION, MANY_TERMS, MATTERS, WITNESS
from tolbot.shadow.replay.naming import amount
from tolbot.shadow.replay.remedy import RemedySearch
from tolbot.shadow.replay.roles import Role
from tolbot.shadow.replay.sizes import size_of
from tolbot.shadow.replay.stability import Loss
from tolbot.shadow.rules.case import Case
from tolbot.shadow.rules.narrowing import dtype_before_final_casts
from tolbot.tensors.dtypes import bits, name_of


def narrow_sum(case: Case) -> Verdict | None:
    def is_long_sum(role: Role) -> bool:
        return role.running is not None and not role.running.carried and role.running.turns >= MANY_TERMS

    for loss in _losses(case):
        if _is_owed_to(is_long_sum, case, loss):
            sums = (role for role in case.stability.roles.own if role.dtype and is_long_sum(role))
            role = min(sums, key=lambda role: bits(role.dtype) if role.dtype else 64)
            assert role.sum and role.dtype
            found = (
                f"{_errs(case, loss)}, since it keeps a sum in {name_of(role.dtype)} over {role.sum.turns:,} additions"
            )
            return because(Reason.NARROW_SUM, found)
    return None


def narrow_positions(case: Case) -> Verdict | None:
    loss = next((loss for loss in _losses(case) if _is_owed_to(lambda role: role.table, case, loss)), None)
    if not loss and _is_at_issue(case) and (coarse := case.stability.coarse_positions()):
        mended = coarse.times > coarse.limit and case.stability.is_mended_by(lambda role: role.position)
        loss = coarse if mended else None
    if loss is None:
        return None
    what = f"positions, angles or constants in {name_of(case.stability.dtype)}"
    return because(Reason.NARROW_POSITIONS, f"{_errs(case, loss)}, since it holds {what}")


def cancellation(case: Case) -> Verdict | None:
    for loss in _losses(case):
        if loss.times > loss.limit and (less := case.stability.witness(loss)) > WITNESS:
            other = f"In {name_of(case.stability.dtype)}, {case.text(case.reference)} would err {amount(less)}× less"
            return because(Reason.CANCELLATION, f"{_errs(case, loss)}. {other}")
    return None


def lossy_formula(case: Case) -> Verdict | None:
    """Where the check has an `atol`, it doesn't ask for every digit of its small elements."""
    for loss in _losses(case):
        if loss.times > loss.limit and (loss.weights is None or not case.evidence.tolerance.atol):
            return because(Reason.LOSSY_FORMULA, f"it is rounding, but {_errs(case, loss)}, as when terms cancel")
    return None


def with_remedy(verdict: Verdict, case: Case) -> Verdict:
    if case.evidence.is_unquantised or not _is_at_issue(case):  # No dtype mends a quantiser's steps.
        return verdict
    side = case.evidence.sides[1 - case.reference]
    search = RemedySearch(case.stability, dtype_before_final_casts(side, case.test_code), case.overshoot)
    find = search.for_a_fault if verdict.reason else search.for_rounding
    return replace(verdict, remedy=find(case.naming.relative))


def _is_at_issue(case: Case) -> bool:
    """Whether the side under test has a twin, and makes a real part of the failure."""
    index = 1 - case.reference
    if case.evidence.opaque(index) or not case.evidence.sides[index].ref.inexact:
        return False
    return not size_of(case.evidence.errors[index]).within(case.failure.scaled(MATTERS))


def _is_owed_to(narrow: Callable[[Role], bool], case: Case, loss: Loss) -> bool:
    limit = AGAINST_CONVENTION if loss.weights is None else loss.limit
    return loss.times > limit and case.stability.is_mended_by(narrow, loss.weights)


def _losses(case: Case) -> list[Loss]:
    return case.stability.losses if _is_at_issue(case) else []


def _errs(case: Case, loss: Loss) -> str:
    where = "" if loss.weights is None else " in its small elements"
    return f"{case.text(1 - case.reference)} errs {amount(loss.times)}× as much{where} as the problem demands"
