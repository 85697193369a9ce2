"""Finds checks whose effective tolerance is wider than on the base, and the failure that each loosening covers."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from tolbot.judge.baseline.baseline import base_tolerances, has_reinterpreted_rtol
from tolbot.judge.baseline.expected_values import moved_expected_values
from tolbot.judge.core.failures import FailureCause, cause_of
from tolbot.judge.core.outcomes import JudgedCheck, passes_under
from tolbot.judge.policy.offers import record_cost
from tolbot.judge.policy.sensitivity import why_too_wide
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
from tolbot.numerics.scales import lower_bound_of


def loosenings_of(
    judged: JudgedCheck,
    before: JudgedCheck | None,
    base_file: Tolerances | None,
    settings: Settings,
    *,
    is_new_case: bool = False,
) -> Iterator[Finding]:
    """Yields the ways in which a check is more lenient than on the base: its tolerance, or its expected values.

    The limits of scores are compared elsewhere, one by one.
    """
    is_a_score = before is not None and judged.check.scores and before.check.scores
    if not is_a_score and (loosening := _wider_tolerance(judged, before, base_file, settings)):
        yield loosening
    # A baseline that is part of a score's expression, as in `abs(evaluate() - 0.9)`, is not in its limits.
    is_a_baseline = is_a_score and judged.check.name != f"bound({judged.check.scores[0].name})"
    if not (is_new_case or is_a_baseline) and (moved := moved_expected_values(judged, before)):
        yield moved


def _wider_tolerance(
    judged: JudgedCheck, before: JudgedCheck | None, base_file: Tolerances | None, settings: Settings
) -> Finding | None:
    """Returns a `loosened` finding if the check's tolerance is wider than on the base.

    A check with no counterpart is compared with the tolerance that the base's file would give it.
    """
    if before and has_reinterpreted_rtol(judged.check, before.check):
        return None
    if before and base_file is not None and judged.check.governed and _has_other_parameters(judged.test, before.test):
        old = base_file.resolve(judged.scope, before.check.code_tolerance, judged.test.parameters)
    elif before:
        old = Resolution(before.tolerance, before.entry)
    elif base_file is not None and judged.check.governed:
        old = base_file.resolve(judged.scope, judged.check.code_tolerance, judged.test.parameters)
    else:
        return None
    if judged.check.discarded or judged.tolerance == old.tolerance or not judged.tolerance.looser_than(old.tolerance):
        return None
    covered = _covered_failure(judged, old.tolerance, settings)
    because, reasons, covers = covered or (None, [], "the old tolerance still passes.")
    in_code = (
        judged.entry is None
        and before is not None
        and not judged.check.code_tolerance.same_as(before.check.code_tolerance)
    )
    where = "the test's code" if in_code else FILE_NAME
    message = f"{describe_loosening(old.tolerance, judged.tolerance)}; {covers} The change is in {where}."
    if lower_bound := lower_bound_of(old.tolerance, judged.check.stats):
        message += (
            f" The lower bound went from {lower_bound} to {lower_bound_of(judged.tolerance, judged.check.stats)}."
        )
    if before and before.check.name != judged.check.name:
        message += f" On the base the check is {before.check.name}."
    if warning := why_too_wide(judged.check.stats, old.tolerance, judged.tolerance):
        message += f" {warning}"
    finding = judged.finding(Cause.LOOSENED, message, because=because, previous=old.tolerance, previous_entry=old.entry)
    finding.reasons = [Reason.LOOSENED, *reasons]
    if because and because.is_rounding and (diagnosis := judged.check.diagnosis) and diagnosis.confirmed:
        finding.enough = diagnosis.proposed
    record_cost(finding, old.tolerance, judged.tolerance)
    return finding


def widened_checks(test: TestResult, base: TestResult | None, *, has_base: bool) -> dict[CheckKey, Tolerance]:
    """Returns the checks that may pass only because of a change, each with the tolerance to diagnose it at.

    The runner calls this. The tolerance is the base's or, for an entry on a check that the base lacks, the code's.
    """
    if not has_base or test.outcome == "skipped":
        return {}
    old = {check.key: check.code_tolerance for check in test.checks if check.origin == "entry"}
    if base:
        if _has_other_parameters(test, base):
            base = replace(base, checks=[replace(check, tolerance=check.code_tolerance) for check in base.checks])
        old |= base_tolerances(test, base)
    return {
        check.key: old[check.key]
        for check in test.checks
        if check.passed
        and not (check.discarded or check.scores)
        and check.key in old
        and not passes(check, old[check.key])
    }


def _has_other_parameters(test: TestResult, base: TestResult) -> bool:
    """Returns whether the same positional id, such as `[dtype0]`, stands for other values on the base."""
    return None not in (test.parameters, base.parameters) and test.parameters != base.parameters


def describe_loosening(old: Tolerance, new: Tolerance) -> str:
    """Returns words such as "10× looser", or just "Looser" where a component was zero."""
    growth = new.growth_from(old)
    return f"{float(f'{growth:.3g}'):,g}× looser" if growth < math.inf else "Looser"


def _covered_failure(judged: JudgedCheck, old: Tolerance, settings: Settings) -> FailureCause | None:
    """Returns the failure that the old tolerance would show, or None if that tolerance still passes.

    The failure counts as rounding only if the policy has no veto against it.
    """
    diagnosis = judged.check.diagnosis
    if passes_under(judged.check, old) and not judged.fails_on_other_inputs(old):
        return None
    cause, reasons, why = cause_of(judged)
    if cause is Cause.UNVERIFIED and not diagnosis:
        return FailureCause(cause, reasons, "what it covers was not diagnosed. `tolbot run --base` does that.")
    if cause is Cause.UNVERIFIED:
        return FailureCause(cause, reasons, f"what it covers could not be verified. {why}")
    if not diagnosis or not cause.is_rounding:
        return FailureCause(cause, reasons, f"it covers a failure that is not rounding ({cause}). {why}")
    if vetoes := own_vetoes(judged, settings):
        objection = vetoes[0].why or why
        words = "what it covers is too large to verify." if vetoes[0].reason in TOO_LARGE else "it looks like rounding."
        return FailureCause(Cause.UNVERIFIED, [veto.reason for veto in vetoes], f"{words} {objection}")
    words = f"the cause is {diagnosis.precision or judged.check.dtype or 'floating-point'} rounding"
    if cause is Cause.REFERENCE:
        words += ", mostly in the reference"
    if diagnosis.proposed and diagnosis.confirmed:
        enough = lower_bound_of(diagnosis.proposed, judged.check.stats) or changed_components(old, diagnosis.proposed)
        words += f"; {enough} would do"
    return FailureCause(cause, [], f"{words}.")


def changed_components(old: Tolerance, new: Tolerance) -> str:
    """Formats the components of `new` that differ from `old`. If only atol differs, its name is left out."""
    changed = {name: value for name, value in new.fields().items() if value != old.fields().get(name)}
    if list(changed) == ["atol"]:
        return f"{new.atol:g}"
    return ", ".join(f"{name} {value:g}" for name, value in changed.items()) or str(new)
