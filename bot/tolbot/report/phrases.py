"""The phrases that the terminal report and the comment share. All of it is plain text."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from tolbot.judge.baseline.loosening import would_do
from tolbot.model.causes import Cause, Subject
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.findings import Finding, Report
from tolbot.model.node_id import NodeId
from tolbot.model.stats import Figure

LARGE_GROWTH = 10


def plural(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def title(report: Report) -> str:
    return "Audit" if report.audit else "Accuracy"


def headline(report: Report) -> str:
    """Counts what blocks, worst first. The same finding on several targets counts once."""
    shown = [finding for finding in report.findings if finding.blocking]
    kinds = Counter(kind for kind, *_ in dict.fromkeys(_identity(finding) for finding in shown or report.findings))
    counted = ", ".join(plural(count, *kind) for kind, count in kinds.items())
    if shown or (report.audit and counted):
        return counted
    if not counted and not report.counts.observed and (report.runs or report.verdict == "fail"):
        return "nothing was measured"
    if report.audit:
        return "nothing to tighten" if report.counts.tests else "no results"
    return f"passed, with {counted}" if counted else "passed"


def _identity(finding: Finding) -> tuple[tuple[str, str], object]:
    kind = finding.cause.traits.counted
    if finding.cause.is_rounding and not finding.suggestion:
        kind = "rounding failure to settle by hand", "rounding failures to settle by hand"
    elif hides_a_failure(finding):
        what = "an unverified failure" if finding.because is Cause.UNVERIFIED else "a failure that isn't rounding"
        kind = f"loosening that hides {what}", f"loosenings that each hide {what}"
    if finding.waived:
        kind = "accepted finding", "accepted findings"
    elif finding.on_base:
        kind = "finding that the base has too", "findings that the base has too"
    return kind, sameness(finding)


def hides_a_failure(finding: Finding) -> bool:
    """Whether it is a loosening over something that is not known to be rounding."""
    return finding.because is not None and not finding.because.is_rounding


def sameness(finding: Finding) -> object:
    """Equal for findings that differ only in their target and figures."""
    if not finding.test or not finding.target:
        return finding.id
    standing = finding.blocking, finding.on_base, bool(finding.suggestion), finding.is_too_large
    return finding.test, finding.check, finding.dtype, finding.cause, finding.because, standing


def tally(report: Report) -> str:
    counts = report.counts
    outcomes = (("passed", counts.passed), ("failed", counts.failed), ("skipped", counts.skipped))
    parts = ", ".join(f"{count:,} {name}" for name, count in outcomes if count)
    seen = f"Checks seen in {counts.observed:,}" if counts.observed else "No check was seen"
    return f"{plural(counts.tests, 'test')}{parts and ': ' + parts}. {seen}."


def unobserved(report: Report, most: int) -> tuple[list[str], str]:
    """The first test functions in which no check was seen, and a remark on the rest."""
    functions = list(dict.fromkeys(NodeId(test).function for test in report.unobserved))
    rest = len(functions) - most
    return functions[:most], f"and {rest:,} more, which --format json lists" if rest > 0 else ""


def cause(finding: Finding) -> str:
    if because := finding.because:
        if because.is_rounding or finding.is_too_large:
            return f"loosened for {_cause(because if because.is_rounding else Cause.ROUNDING, finding)}"
        return f"loosening hides {because.traits.hidden or _cause(because, finding)}"
    if finding.cause is Cause.DRIFT:
        return f"drift: the error grew {_times(finding.error_growth or math.inf)}"
    if finding.cause is Cause.MISSING and finding.test:
        return "missing: removed, renamed or skipped" if finding.dropped else "missing: needs a new run"
    if finding.cause is Cause.ERROR and finding.test:
        return f"error: {_first_words(finding.message)}"
    if finding.cause is Cause.LOOSENED and finding.target:
        return "loosened, but the old tolerance passes"
    return _cause(finding.cause, finding)


def _cause(which: Cause, finding: Finding) -> str:
    if not which.is_rounding:
        return which.traits.words or which.value
    precision = (finding.diagnosis and finding.diagnosis.precision) or finding.dtype
    if finding.is_too_large:
        return f"{precision or ''} rounding, too large to vouch for".strip()
    return f"{precision or ''} rounding{' in the reference' if which is Cause.REFERENCE else ''}".strip()


def _first_words(message: str) -> str:
    """The first line, and the next one too if the first ends in a colon, as an exception's bare name does."""
    line = re.sub(r":\s*\n\s*", ": ", message.strip()).partition("\n")[0]
    return line if len(line) <= 60 else f"{line[:59]}…"


def number(value: Figure | None) -> str:
    return "" if value is None else f"{float(value):.3g}"


def mismatched(finding: Finding) -> str:
    return "" if finding.mismatched is None or finding.total is None else f"{finding.mismatched:,} / {finding.total:,}"


def greatest(finding: Finding) -> str:
    """The greatest difference, and the expected value at that element."""
    point = finding.stats.abs_at if finding.stats and isinstance(finding.max_abs, float) else None
    against_zeros = finding.stats and not finding.stats.expected_max  # As every bound written by hand is.
    return number(finding.max_abs) + (
        f" at {number(point.expected)}" if point and finding.max_abs and not against_zeros else ""
    )


def in_force(finding: Finding) -> Tolerance | None:
    if finding.atol is None and finding.multiplier is None:
        return None
    return Tolerance(finding.atol or 0.0, finding.rtol or 0.0, finding.multiplier)


def changes(finding: Finding) -> list[tuple[str, str, str]]:
    """(name, before, after) for each component that a loosening changed or that an offer would change."""
    offer = finding.suggestion or finding.candidate
    before, after = (in_force(finding), offer.tolerance) if offer else (finding.previous, in_force(finding))
    if after is None or (before is None and not offer and finding.cause is not Cause.LOOSENED):
        return []
    old = before.fields() if before else {}
    changed = ((name, value) for name, value in after.fields().items() if value != old.get(name))
    return [(name, f"{old[name]:g}" if name in old else "?", f"{value:g}") for name, value in changed]


def growth(finding: Finding) -> str:
    return _times(finding.growth) if finding.growth and float(finding.growth) > 1 else ""


def _times(factor: Figure) -> str:
    return "from zero" if float(factor) == math.inf else f"{float(f'{float(factor):.2g}'):,g}×"


def enough(finding: Finding) -> str:
    """What a loosening could have stopped at, where it went further."""
    now = in_force(finding)
    if not finding.enough or not finding.previous or not now or not now.looser_than(finding.enough):
        return ""
    return f"{would_do(finding.previous, finding.enough)} would do"


def is_large(finding: Finding) -> bool:
    return float(finding.growth or 0) >= LARGE_GROWTH


def scope(entry: Entry) -> str:
    return ", ".join(field for field in entry.scope[2:] if field) or "every dtype and device"


def fix(finding: Finding) -> str:
    """The change in the code that a report leads with, if one is known."""
    if remedy := finding.remedy:
        return remedy.text
    if finding.parts_at:
        return f"The sides part at {finding.parts_at}."
    edit = finding.edit
    return f"Change `{edit.old}` to `{edit.new}` at {edit.file}:{edit.line}." if edit else ""


def remarks(finding: Finding) -> Iterator[str]:
    """What a reviewer needs besides the message, a sentence at a time."""
    diagnosis, offer = finding.diagnosis, finding.suggestion or finding.candidate
    if diagnosis and (finding.cause.traits.subject is Subject.COMPARISON or finding.cause is Cause.LOOSENED):
        if diagnosis.advice:
            yield diagnosis.advice
        if diagnosis.fallbacks:
            yield f"Fallbacks: {', '.join(diagnosis.fallbacks)}."
        if finding.suggestion or finding.edit:
            yield from _sizing(diagnosis)
    if entry := offer or (finding.entry if finding.cause in (Cause.LOOSENED, Cause.STALE, Cause.SLACK) else None):
        pattern = f"{entry.test}, " if entry.test != finding.test else ""
        emulated = " Its evidence is emulated." if (entry.evidence or {}).get("emulated") else ""
        yield f"Scope: {pattern}{scope(entry)}.{emulated}"
    if finding.cost and all(math.isfinite(float(side)) for side in finding.cost):
        before, after = (f"{float(f'{float(side) * 100:.2g}'):g}%" for side in finding.cost)
        yield f"Smallest uniform error caught: {before} before, {after} after."
    for metric in finding.metrics:
        figures = f"{float(metric.value):g}, against a baseline of {float(metric.baseline):g}"
        yield f"Metric {metric.name}: {figures}. Relative loss: {metric.loss * 100:.2g}%."
    if finding.on_base:
        yield "The base has this too, so it doesn't block."
    if finding.waived:
        yield f"Accepted: {finding.waived}"


def _sizing(diagnosis: Diagnosis) -> Iterator[str]:
    """For a lone input, the explanation says why."""
    if diagnosis.confirmations:
        yield f"Sized on {plural(diagnosis.inputs, 'input')}, confirmed on {diagnosis.confirmations:,} more."
    elif diagnosis.inputs > 1:
        yield f"Sized on {diagnosis.inputs:,} inputs; the test gave no others to confirm it on."
