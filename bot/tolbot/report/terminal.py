"""The report for a terminal: a few lines for each finding, then the verdict and the next command."""

import os
import re
import shlex
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from tolbot.model.causes import Cause, Subject
from tolbot.model.findings import Finding, Report
from tolbot.report import escape, phrases

MOST_OF_A_CAUSE = 20
_MESSAGE_LINES = 8
_MOST_UNOBSERVED = 5
# Never wrapped: a quoted command or expression, a tolerance with its name, or a finding's id.
_UNBROKEN = re.compile(r"`[^`]*`|\b(?:atol|rtol|multiplier) [\d?][\w.+-]*(?: -> [\w.+-]+)?|\bid [0-9a-f]{10}\b")
_ENDS_IN_A_COMMAND = re.compile(r"(.*:) `((?:tolbot|pytest) .*)`")
# The text, and its `rich` style.
Line = tuple[str, str]


def print_report(report: Report, *, results: Sequence[str] | None = ()) -> None:
    """Prints the report to stdout, in colour if that is a terminal.

    `results` are the arguments that name the results, for the command at the end. None leaves that command out.
    """
    encoding, width = sys.stdout.encoding or "utf-8", min(max(shutil.get_terminal_size().columns, 40), 120)
    lines = [
        (escape.terminal(text).encode(encoding, "replace").decode(encoding), style)
        for text, style in _lines(report, results, width)
    ]
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        _print_in_colour(lines)
    else:
        print("\n".join(text for text, _ in lines), flush=True)


def _print_in_colour(lines: Sequence[Line]) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True, highlight=False)
    for line in lines:
        console.print(Text(*line))


def render_text(report: Report, *, results: Sequence[str] = (), width: int = 80) -> str:
    return "".join(f"{escape.terminal(text)}\n" for text, _ in _lines(report, results, width))


def _lines(report: Report, results: Sequence[str] | None, width: int) -> Iterator[Line]:
    """Yields each line of the report with its `rich` style."""
    seen: Counter[Cause] = Counter()
    for finding in report.findings:
        seen[finding.cause] += 1
        if seen[finding.cause] <= MOST_OF_A_CAUSE:
            yield from _finding(finding, width)
            yield "", ""
    notes = list(report.notes)
    if hidden := [f"{n - MOST_OF_A_CAUSE:,} {cause}" for cause, n in seen.items() if n > MOST_OF_A_CAUSE]:
        notes.insert(0, f"Not shown: {', '.join(hidden)}. --format json lists every finding.")
    functions, rest = phrases.unobserved_functions(report, _MOST_UNOBSERVED)
    if functions:
        notes.append(f"No check was seen in: {', '.join(filter(None, [*functions, rest]))}.")
    for note in notes:
        yield from _wrapped(note, width, "dim", indent="")
    yield phrases.tally(report), ""
    verdict = f"{phrases.title(report)}: {phrases.headline(report)}"
    yield from _wrapped(verdict, width, "bold green" if report.verdict == "pass" else "bold red", indent="")
    if results is not None:
        yield from _next_step(report, shlex.join(results) or "RESULTS")


def _finding(finding: Finding, width: int) -> Iterator[Line]:
    colour = "cyan" if not finding.blocking else "yellow" if finding.suggestion or finding.edit else "red"
    yield f"{finding.cause}  {escape.shorten(finding.test or finding.target or 'results', 300)}", f"bold {colour}"
    if finding.check:
        yield f"  {escape.shorten(finding.check, 300)}", ""
    place = f"{finding.file}:{finding.line}" if finding.file and finding.line else finding.file
    facts = (place, finding.test and finding.target, finding.dtype, f"id {finding.id}")
    yield from _wrapped(", ".join(filter(None, facts)), width, "dim")
    yield from _wrapped(phrases.fix(finding), width, "bold")
    # These are `assert_close`'s words without its colons. With them, triage would read this report as another failure.
    yield from _wrapped(phrases.mismatched(finding) and f"Mismatched elements {phrases.mismatched(finding)}", width)
    difference = (
        phrases.greatest_difference(finding) and f"Greatest absolute difference {phrases.greatest_difference(finding)}",
        str(phrases.in_force(finding) or ""),
    )
    yield from _wrapped("; ".join(filter(None, difference)), width)
    for line in escape.shorten(finding.message, 2000).splitlines()[:_MESSAGE_LINES]:
        command = _ENDS_IN_A_COMMAND.fullmatch(line)
        yield from _wrapped(command[1] if command else line, width)
        if command:  # Alone and without its backticks, which a shell would act on.
            yield f"    {command[2]}", "bold"
    if changes := ", ".join(f"{name} {before} -> {after}" for name, before, after in phrases.changes(finding)):
        label = "Suggestion" if finding.suggestion else "Candidate, not verified" if finding.candidate else "Change"
        size = phrases.growth(finding) + (", a large increase" if phrases.is_large(finding) else "")
        yield from _wrapped(f"{label}: {changes}{size and f' ({size})'}", width, "bold")
    yield from _wrapped(" ".join(phrases.remarks(finding)), width)


def _wrapped(text: str, width: int, style: str = "", indent: str = "  ") -> Iterator[Line]:
    """Wraps text without breaking a word, a quoted command or a tolerance, so that they can be copied."""
    wrapper = textwrap.TextWrapper(width, indent, indent, break_long_words=False, break_on_hyphens=False)
    held = _UNBROKEN.sub(lambda found: found[0].replace(" ", "\0"), escape.printable(escape.shorten(text, 4000)))
    return ((line.replace("\0", " "), style) for line in wrapper.wrap(held))


def _next_step(report: Report, results: str) -> Iterator[Line]:
    """Yields the command that the user most likely wants next, below a line that introduces it."""
    findings = [finding for finding in report.findings if not finding.waived]
    blocking = [finding for finding in findings if finding.blocking]
    candidate = next((finding for finding in blocking if finding.candidate), None)
    failing = next(
        (f for f in blocking if f.test and f.target and f.cause.traits.subject in (Subject.COMPARISON, Subject.ERROR)),
        None,
    )
    if any(finding.suggestion and finding.cause.is_rounding for finding in findings):
        step = "To write the suggestions into tolerances.json:", f"tolbot apply {results}"
    elif not blocking and any(f.entry and f.cause in (Cause.SLACK, Cause.STALE) for f in findings):
        step = "To tighten tolerances.json:", f"tolbot audit {results} --write"
    elif candidate and report.runs:
        step = (
            "To accept a candidate that you have checked yourself:",
            f"tolbot apply {results} --only {candidate.id} --reason 'why it is safe'",
        )
    elif failing and failing.reproduce:
        step = "To run the first failing test again:", failing.reproduce
    else:
        return
    yield step[0], ""
    yield f"  {step[1]}", "bold"
