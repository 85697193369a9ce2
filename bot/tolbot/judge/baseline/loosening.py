"""Finds checks whose effective tolerance is wider than on the base, and the failure that each loosening covers."""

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
    judged: JudgedCheck, before: JudgedCheck | None, base_file: Tolerances | None, settings: Settings
) -> Finding | None:
    """Returns a `loosened` finding if the check's tolerance is wider than on the base.

    A check with no counterpart is compared with the tolerance that the base's file would give it.
    """
    if before and is_read_anew(judged.check, before.check):
        return None
    if before and base_file is not None and judged.check.governed and _has_other_parameters(judged.test, before.test):
        old = base_file.resolve(judged.scope, before.check.code, judged.test.parameters)
    elif before:
        old = Resolution(before.tolerance, before.entry)
    elif base_file is not None and judged.check.governed:
        old = base_file.resolve(judged.scope, judged.check.code, judged.test.parameters)
    else:
        return None
    if judged.check.discarded or judged.tolerance == old.tolerance or not judged.tolerance.looser_than(old.tolerance):
        return None
    covered = _covered_failure(judged, old.tolerance, settings)
    because, reasons, covers = covered or (None, [], "the old tolerance still passes.")
    in_code = judged.entry is None and before is not None and not judged.check.code.same_as(before.check.code)
    where = "the test's code" if in_code else FILE_NAME
    message = f"{how_much(old.tolerance, judged.tolerance)}; {covers} The change is in {where}."
    if lower_bound := floor_of(old.tolerance, judged.check.stats):
        message += f" The lower bound went from {lower_bound} to {floor_of(judged.tolerance, judged.check.stats)}."
    if before and before.check.name != judged.check.name:
        message += f" On the base the check is {before.check.name}."
    if warning := too_wide(judged.check.stats, old.tolerance, judged.tolerance):
        message += f" {warning}"
    finding = judged.finding(Cause.LOOSENED, message, because=because, previous=old.tolerance, previous_entry=old.entry)
    finding.reasons = [Reason.LOOSENED, *reasons]
    if because and because.is_rounding and (diagnosis := judged.check.diagnosis) and diagnosis.confirmed:
        finding.enough = diagnosis.proposed
    price(finding, old.tolerance, judged.tolerance)
    return finding


def widened(test: TestResult, base: TestResult | None, *, has_base: bool) -> dict[CheckKey, Tolerance]:
    """Returns the checks that may pass only because of a change, each with the tolerance to diagnose it at.

    The runner calls this. The tolerance is the base's or, for an entry on a check that the base lacks, the code's.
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
    """Returns whether the same positional id, such as `[dtype0]`, stands for other values on the base."""
    return None not in (test.parameters, base.parameters) and test.parameters != base.parameters


def how_much(old: Tolerance, new: Tolerance) -> str:
    """Returns words such as "10× looser", or just "Looser" where a component was zero."""
    growth = new.growth_from(old)
    return f"{float(f'{growth:.3g}'):,g}× looser" if growth < math.inf else "Looser"


def _covered_failure(judged: JudgedCheck, old: Tolerance, settings: Settings) -> Why | None:
    """Returns the failure that the old tolerance would show, or None if that tolerance still passes.

    The failure counts as rounding only if the policy has no veto against it.
    """
    diagnosis = judged.check.diagnosis
    if passes_under(judged.check, old) and not judged.fails_elsewhere(old):
        return None
    cause, reasons, why = cause_of(judged)
    if cause is Cause.UNVERIFIED and not diagnosis:
        return Why(cause, reasons, "what it covers was not diagnosed. `tolbot run --base` does that.")
    if cause is Cause.UNVERIFIED:
        return Why(cause, reasons, f"what it covers could not be verified. {why}")
    if not diagnosis or not cause.is_rounding:
        return Why(cause, reasons, f"it covers a failure that is not rounding ({cause}). {why}")
    if vetoes := own_vetoes(judged, settings):
        objection = vetoes[0].why or why
        words = "what it covers is too large to verify." if vetoes[0].reason in TOO_LARGE else "it looks like rounding."
        return Why(Cause.UNVERIFIED, [veto.reason for veto in vetoes], f"{words} {objection}")
    words = f"the cause is {diagnosis.precision or judged.check.dtype or 'floating-point'} rounding"
    if cause is Cause.REFERENCE:
        words += ", mostly in the reference"
    if diagnosis.proposed and diagnosis.confirmed:
        words += f"; {floor_of(diagnosis.proposed, judged.check.stats) or would_do(old, diagnosis.proposed)} would do"
    return Why(cause, [], f"{words}.")


def would_do(old: Tolerance, new: Tolerance) -> str:
    """Formats the components of `new` that differ from `old`. If only atol differs, its name is left out."""
    changed = {name: value for name, value in new.fields().items() if value != old.fields().get(name)}
    if list(changed) == ["atol"]:
        return f"{new.atol:g}"
    return ", ".join(f"{name} {value:g}" for name, value in changed.items()) or str(new)
