"""The phrases that the terminal report, the comment and the HTML page share. All of them are plain text."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from tolbot.judge.baseline.loosening import changed_components
from tolbot.model.causes import Cause, Subject
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.findings import Finding, Report
from tolbot.model.node_id import NodeId
from tolbot.model.reasons import Reason
from tolbot.model.stats import JsonFloat
from tolbot.report import scores
from tolbot.report.groups import check_of, groups_of

LARGE_GROWTH = 10


def plural(count: int, one: str, many: str = "") -> str:
    """Returns the count with its noun, such as "1 test" or "1,200 tests". `many` is an irregular plural."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def title(report: Report) -> str:
    return "Audit" if report.audit else "Accuracy"


def headline(report: Report) -> str:
    """Returns the verdict in words, which counts what blocks, worst first.

    A fault counts once, however many tests it breaks. A change counts once for each check, on however many targets.
    """
    blocking = [finding for finding in report.findings if finding.blocking]
    group_of = {id(finding): number for number, group in enumerate(groups_of(report)) for finding in group.findings}
    items: dict[tuple[str, str], set[object]] = defaultdict(set)
    tests: dict[tuple[str, str], set[str | None]] = defaultdict(set)
    for finding in blocking or report.findings:
        is_fault = finding.cause.traits.subject in (Subject.COMPARISON, Subject.ERROR) and not finding.suggestion
        kind = _headline_labels(finding)
        items[kind].add(group_of[id(finding)] if is_fault else (check_of(finding), finding.cause))
        tests[kind].add(finding.test)
    counted = ", ".join(
        plural(len(found), *kind) + f" ({len(tests[kind]):,} tests)" * (len(tests[kind]) > len(found))
        for kind, found in items.items()
    )
    if blocking or (report.audit and counted):
        return counted
    if not counted and not report.counts.observed and (report.runs or report.verdict == "fail"):
        return "nothing was measured"
    if report.audit:
        return "nothing to tighten" if report.counts.tests else "no results"
    return f"passed, with {counted}" if counted else "passed"


def _headline_labels(finding: Finding) -> tuple[str, str]:
    """Returns the singular and plural label that the headline counts a finding under."""
    kind = finding.cause.traits.headline_labels
    if finding.cause.is_rounding and not finding.suggestion:
        kind = "rounding failure to fix by hand", "rounding failures to fix by hand"
    elif Reason.EXPECTED_CHANGED in finding.reasons:
        kind = "change of expected values to review", "changes of expected values to review"
    elif finding.score and finding.cause is Cause.DRIFT:
        kind = "score that moved", "scores that moved"
    elif finding.score and finding.cause is Cause.LOOSENED and not hides_a_failure(finding):
        kind = Cause.NOISE.traits.headline_labels
    elif hides_a_failure(finding):
        fault = "a change in a score" if finding.score else "a failure that isn't rounding"
        what = "an unverified failure" if finding.because is Cause.UNVERIFIED else fault
        kind = f"loosening that hides {what}", f"loosenings that each hide {what}"
    if finding.waived:
        kind = "accepted finding", "accepted findings"
    elif finding.on_base:
        kind = "finding that the base branch has too", "findings that the base branch has too"
    return kind


def hides_a_failure(finding: Finding) -> bool:
    """Returns whether the finding is a loosening that covers a failure which is not known to be rounding or noise."""
    return finding.because not in (None, Cause.NOISE) and not (finding.because and finding.because.is_rounding)


def tally(report: Report) -> str:
    """Returns the sentences that count the tests by outcome, and those in which a check was seen."""
    counts = report.counts
    outcomes = (("passed", counts.passed), ("failed", counts.failed), ("skipped", counts.skipped))
    parts = ", ".join(f"{count:,} {name}" for name, count in outcomes if count)
    seen = f"Numeric checks seen in {counts.observed:,}" if counts.observed else "No check was seen"
    return f"{plural(counts.tests, 'test')}{parts and ': ' + parts}. {seen}."


def unobserved_functions(report: Report, most: int) -> tuple[list[str], str]:
    """Returns the first `most` test functions in which no check was seen, and a remark that counts the rest."""
    functions = list(dict.fromkeys(NodeId(test).function for test in report.unobserved))
    rest = len(functions) - most
    return functions[:most], f"and {rest:,} more, which --format json lists" if rest > 0 else ""


def cause(finding: Finding) -> str:
    """Returns the finding's cause in a few words, for a table's cell or an annotation's title."""
    if finding.score:
        return scores.cause(finding)
    if because := finding.because:
        if Reason.EXPECTED_CHANGED in finding.reasons:
            covers = {Cause.ROUNDING: "by rounding", Cause.LOGIC: "with the mathematics"}
            return f"expected values moved {covers.get(because, 'for an unverified reason')}"
        if because.is_rounding or finding.is_too_large:
            return f"loosened for {_cause_label(because if because.is_rounding else Cause.ROUNDING, finding)}"
        return f"loosening hides {because.traits.hidden_label or _cause_label(because, finding)}"
    if finding.cause is Cause.DRIFT:
        return f"drift: the error grew {_times(finding.error_growth or math.inf)}"
    if finding.cause is Cause.MISSING and finding.test:
        return "missing: removed, renamed or skipped" if finding.dropped else "missing: needs a new run"
    if finding.cause is Cause.ERROR and finding.test:
        return f"error: {_first_line(finding.message)}"
    if finding.cause is Cause.LOOSENED and finding.target:
        return "loosened, but the old tolerance passes"
    return _cause_label(finding.cause, finding)


def _cause_label(which: Cause, finding: Finding) -> str:
    """Returns the label of one cause. For rounding, it names the precision."""
    if not which.is_rounding:
        return which.traits.label or which.value
    precision = (finding.diagnosis and finding.diagnosis.precision) or finding.dtype
    if finding.is_too_large:
        return f"{precision or ''} rounding, too large to verify".strip()
    return f"{precision or ''} rounding{' in the reference' if which is Cause.REFERENCE else ''}".strip()


def _first_line(message: str) -> str:
    """Returns the first line, shortened. If it ends in a colon, as a bare exception name does, the next is added."""
    line = re.sub(r":\s*\n\s*", ": ", message.strip()).partition("\n")[0]
    return line if len(line) <= 60 else f"{line[:59]}…"


def number(value: JsonFloat | None) -> str:
    """Formats a value to three significant digits, and None as an empty string."""
    return "" if value is None else f"{float(value):.3g}"


def mismatched(finding: Finding) -> str:
    """Returns the mismatched and total elements, such as "161 / 288", or an empty string if they are unknown."""
    return "" if finding.mismatched is None or finding.total is None else f"{finding.mismatched:,} / {finding.total:,}"


def has_differences(finding: Finding) -> bool:
    """Returns False for tokens, indices and codes, whose differences mean nothing. Any integers may be such."""
    are_integers = finding.cause is Cause.EXACT and finding.stats and not finding.dtype
    return not (are_integers or (finding.diagnosis and finding.diagnosis.of_choices))


def greatest_difference(finding: Finding) -> str:
    """Formats the greatest absolute difference, as in "0.0324 (expected value 33.4)"."""
    if not has_differences(finding):
        return ""
    point = finding.stats.abs_at if finding.stats and isinstance(finding.max_abs, float) else None
    against_zeros = finding.stats and not finding.stats.expected_max  # True of every hand-written bound.
    return number(finding.max_abs) + (
        f" (expected value {number(point.expected)})" if point and finding.max_abs and not against_zeros else ""
    )


def score(finding: Finding) -> str:
    """Returns a score's value with its history's mean and spread, or an empty string for any other finding."""
    return scores.summary(finding.score) if finding.score else ""


def in_force(finding: Finding) -> Tolerance | None:
    """Returns the tolerance that the check was held to, if the finding records it."""
    if finding.atol is None and finding.multiplier is None:
        return None
    return Tolerance(finding.atol or 0.0, finding.rtol or 0.0, finding.multiplier)


def changes(finding: Finding) -> list[tuple[str, str, str]]:
    """Returns (name, before, after) for each component that a loosening changed or that an offer would change."""
    if finding.score:
        return scores.changes(finding.score)
    offer = finding.suggestion or finding.candidate
    before, after = (in_force(finding), offer.tolerance) if offer else (finding.previous, in_force(finding))
    if after is None or Reason.EXPECTED_CHANGED in finding.reasons:
        return []
    if before is None and not offer and finding.cause is not Cause.LOOSENED:
        return []
    old = before.fields() if before else {}
    changed = ((name, value) for name, value in after.fields().items() if value != old.get(name))
    return [(name, f"{old[name]:g}" if name in old else "?", f"{value:g}") for name, value in changed]


def growth(finding: Finding) -> str:
    """Returns how much an offer or a loosening widens the tolerance, such as "10×", or an empty string."""
    return _times(finding.growth) if finding.growth and float(finding.growth) > 1 else ""


def _times(factor: JsonFloat) -> str:
    return "from zero" if float(factor) == math.inf else f"{float(f'{float(factor):.2g}'):,g}×"


def sufficient_tolerance(finding: Finding) -> str:
    """Returns a phrase with the tolerance that diagnosis confirmed, if a loosening went further than that."""
    now = in_force(finding)
    if not finding.enough or not finding.previous or not now or not now.looser_than(finding.enough):
        return ""
    return f"{changed_components(finding.previous, finding.enough)} would do"


def is_large(finding: Finding) -> bool:
    """Returns whether the tolerance grows by `LARGE_GROWTH` times or more, which reports flag."""
    return float(finding.growth or 0) >= LARGE_GROWTH


def scope(entry: Entry) -> str:
    """Returns the dtype, device, chip and mode that an entry is limited to, in words."""
    return ", ".join(field for field in entry.scope[2:] if field) or "every dtype and device"


def edit(finding: Finding) -> str:
    """Returns the sentence on the number to change in a bound written by hand, or an empty string."""
    edit = finding.edit
    return f"Change `{edit.old}` to `{edit.new}` at {edit.file}:{edit.line}." if edit else ""


def remarks(finding: Finding) -> Iterator[str]:
    """Yields what a reviewer needs besides the message, a sentence at a time."""
    diagnosis, offer = finding.diagnosis, finding.suggestion or finding.candidate
    if diagnosis and (finding.cause.traits.subject is Subject.COMPARISON or finding.cause is Cause.LOOSENED):
        if diagnosis.advice:
            yield diagnosis.advice
        if diagnosis.fallbacks:
            yield f"Compiler fallbacks: {', '.join(diagnosis.fallbacks)}."
        if finding.suggestion or finding.edit:
            yield from _sizing(diagnosis)
    if entry := offer or (finding.entry if finding.cause in (Cause.LOOSENED, Cause.STALE, Cause.SLACK) else None):
        pattern = f"{entry.test}, " if entry.test != finding.test else ""
        emulated = " Measured with emulated TF32." if (entry.evidence or {}).get("emulated") else ""
        yield f"Scope: {pattern}{scope(entry)}.{emulated}"
    if finding.score:
        yield from scores.cost(finding.score)
    if finding.cost and all(math.isfinite(float(error)) for error in finding.cost):
        before, after = (f"{float(f'{float(error) * 100:.2g}'):g}%" for error in finding.cost)
        yield f"Smallest uniform relative error caught: {before} before, {after} after."
    for metric in finding.metrics:
        values = f"{float(metric.value):g}, against a baseline of {float(metric.baseline):g}"
        yield f"Metric {metric.name}: {values}. Relative loss: {metric.loss * 100:.2g}%."
    if finding.on_base:
        yield "The base branch has this too, so it doesn't block."
    if finding.waived:
        yield f"Accepted: {finding.waived}"


def _sizing(diagnosis: Diagnosis) -> Iterator[str]:
    """Yields a sentence on the inputs behind a proposed tolerance. The explanation covers the case of a lone input."""
    if diagnosis.confirmations:
        yield f"Tolerance sized on {plural(diagnosis.inputs, 'input')}, confirmed on {diagnosis.confirmations:,} more."
    elif diagnosis.inputs > 1:
        yield f"Tolerance sized on {diagnosis.inputs:,} inputs; the test gave no others to confirm it on."
