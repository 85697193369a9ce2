"""Checks whose effective tolerance is wider than on the base, and what each widening covers."""

import math

from msgspec.structs import replace

from tolbot.judge.baseline.baseline import base_tolerances, is_read_anew
from tolbot.judge.core.failures import Why, cause_of
from tolbot.judge.core.outcomes import JudgedCheck, passes_under
from tolbot.judge.policy.offers import price
from tolbot.judge.policy.sensitivity import too_wide
from tolbot.judge.policy.vetoes import own_vetoes
from tolbot.model.causes import Cause
from tolbot.model.checks import CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.findings import Finding
from tolbot.model.reasons import TOO_LARGE, Reason
from tolbot.model.results import TestResult
from tolbot.model.setting_values import Settings
from tolbot.model.tolerances import FILE_NAME, Resolution, Tolerances
from tolbot.numerics.criteria import passes
from tolbot.numerics.scales import floor_of


def loosened(
    one: JudgedCheck, before: JudgedCheck | None, base_file: Tolerances | None, settings: Settings
) -> Finding | None:
    """A check with no counterpart is held against what the base's file would give it."""
    if before and is_read_anew(one.check, before.check):
        return None
    if before and base_file is not None and one.check.governed and _has_other_parameters(one.test, before.test):
        old = base_file.resolve(one.scope, before.check.code, one.test.parameters)
    elif before:
        old = Resolution(before.tolerance, before.entry)
    elif base_file is not None and one.check.governed:
        old = base_file.resolve(one.scope, one.check.code, one.test.parameters)
    else:
        return None
    if one.check.discarded or one.tolerance == old.tolerance or not one.tolerance.looser_than(old.tolerance):
        return None
    covered = _covers(one, old.tolerance, settings)
    because, reasons, covers = covered or (None, [], "the old tolerance still passes.")
    in_code = one.entry is None and before is not None and not one.check.code.same_as(before.check.code)
    where = "the test's code" if in_code else FILE_NAME
    message = f"{how_much(old.tolerance, one.tolerance)}; {covers} The change is in {where}."
    if floor := floor_of(old.tolerance, one.check.stats):
        message += f" The floor went from {floor} to {floor_of(one.tolerance, one.check.stats)}."
    if before and before.check.name != one.check.name:
        message += f" On the base the check is {before.check.name}."
    if warning := too_wide(one.check.stats, old.tolerance, one.tolerance):
        message += f" {warning}"
    finding = one.finding(Cause.LOOSENED, message, because=because, previous=old.tolerance, previous_entry=old.entry)
    finding.reasons = [Reason.LOOSENED, *reasons]
    if because and because.is_rounding and (diagnosis := one.check.diagnosis) and diagnosis.confirmed:
        finding.enough = diagnosis.proposed
    price(finding, old.tolerance, one.tolerance)
    return finding


def widened(test: TestResult, base: TestResult | None, *, has_base: bool) -> dict[CheckKey, Tolerance]:
    """For the runner: the checks that may pass only because of a change, each with the tolerance to diagnose it at.

    That is the base's, or for an entry on a check that the base lacks, the code's.
    """
    if not has_base or test.outcome == "skipped":
        return {}
    old = {check.key: check.code for check in test.checks if check.origin == "entry"}
    if base:
        if _has_other_parameters(test, base):
            base = replace(base, checks=[replace(check, tolerance=check.code) for check in base.checks])
        old |= base_tolerances(test, base)
    return {
        check.key: old[check.key]
        for check in test.checks
        if check.passed and not check.discarded and check.key in old and not passes(check, old[check.key])
    }


def _has_other_parameters(test: TestResult, base: TestResult) -> bool:
    return None not in (test.parameters, base.parameters) and test.parameters != base.parameters


def how_much(old: Tolerance, new: Tolerance) -> str:
    growth = new.growth_from(old)
    return f"{float(f'{growth:.3g}'):,g}× looser" if growth < math.inf else "Looser"


def _covers(one: JudgedCheck, old: Tolerance, settings: Settings) -> Why | None:
    """The failure that the old tolerance would show. It counts as rounding only where the policy would vouch for it."""
    diagnosis = one.check.diagnosis
    if passes_under(one.check, old) and not one.fails_elsewhere(old):
        return None
    cause, reasons, why = cause_of(one)
    if cause is Cause.UNVERIFIED and not diagnosis:
        return Why(cause, reasons, "what it covers was not diagnosed. `tolbot run --base` does that.")
    if cause is Cause.UNVERIFIED:
        return Why(cause, reasons, f"what it covers could not be verified. {why}")
    if not diagnosis or not cause.is_rounding:
        return Why(cause, reasons, f"it covers a failure that is not rounding ({cause}). {why}")
    if vetoes := own_vetoes(one, settings):
        doubt = vetoes[0].why or why
        words = (
            "what it covers is too large to vouch for." if vetoes[0].reason in TOO_LARGE else "it looks like rounding."
        )
        return Why(Cause.UNVERIFIED, [veto.reason for veto in vetoes], f"{words} {doubt}")
    words = f"the cause is {diagnosis.precision or one.check.dtype or 'floating-point'} rounding"
    if cause is Cause.REFERENCE:
        words += ", mostly in the reference"
    if diagnosis.proposed and diagnosis.confirmed:
        words += f"; {floor_of(diagnosis.proposed, one.check.stats) or would_do(old, diagnosis.proposed)} would do"
    return Why(cause, [], f"{words}.")


def would_do(old: Tolerance, new: Tolerance) -> str:
    """The components of `new` that differ from `old`. A lone atol goes without its name."""
    changed = {name: value for name, value in new.fields().items() if value != old.fields().get(name)}
    if list(changed) == ["atol"]:
        return f"{new.atol:g}"
    return ", ".join(f"{name} {value:g}" for name, value in changed.items()) or str(new)
