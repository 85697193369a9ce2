"""The report for a terminal: a few lines for each group of findings, then the verdict and the next command."""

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
from tolbot.report.groups import Group, check_of, groups_of, worst

MOST_OF_A_CAUSE = 20
_MOST_IN_A_GROUP = 20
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
    groups = groups_of(report)
    seen: Counter[Cause] = Counter()
    hidden: Counter[Cause] = Counter()
    for group in groups:
        seen[group.lead.cause] += 1
        if seen[group.lead.cause] <= MOST_OF_A_CAUSE:
            yield from _group(group, width)
            yield "", ""
        else:
            hidden.update(finding.cause for finding in group.findings)
    notes = list(report.notes)
    if counts := ", ".join(f"{count:,} {cause}" for cause, count in hidden.items()):
        notes.insert(0, f"Not shown: {counts}. --format json lists every finding.")
    functions, rest = phrases.unobserved_functions(report, _MOST_UNOBSERVED)
    if functions:
        notes.append(f"No check was seen in: {', '.join(filter(None, [*functions, rest]))}.")
    for note in notes:
        yield from _wrapped(note, width, "dim", indent="")
    yield phrases.tally(report), ""
    verdict = f"{phrases.title(report)}: {phrases.headline(report)}"
    yield from _wrapped(verdict, width, "bold green" if report.verdict == "pass" else "bold red", indent="")
    if results is not None:
        yield from _next_step(report, groups, shlex.join(results) or "RESULTS")


def _group(group: Group, width: int) -> Iterator[Line]:
    """Yields the group's places, the findings of its first check in full, and a line for each of the others."""
    lead = group.lead
    name = escape.shorten(lead.test or lead.target or "results", 300)
    yield _heading(lead, name if group.tests == 1 else f"{group.tests:,} tests")
    for number, place in enumerate(lead.places):
        yield from _wrapped(place.text, width, "" if number else "bold")
        if place.source:
            yield f"    {place.line} | {escape.shorten(place.source, 200)}", "cyan"
    if group.tests > 1:
        yield f"  {name}", ""
    if lead.check:
        yield f"  {escape.shorten(lead.check, 300)}", ""
    yield from _finding(lead, width)
    in_full = [worst(row) for row in group.rows[1:] if check_of(row[0]) == check_of(lead)]
    for finding in in_full:
        yield _heading(finding, "the same check")
        yield from _finding(finding, width)
    shown = {finding.id for finding in (lead, *in_full)}
    if others := [finding for finding in group.findings if finding.id not in shown]:
        yield "  Also:", ""
    for finding in others[:_MOST_IN_A_GROUP]:
        yield from _wrapped(_in_brief(finding, lead), width, indent="    ")
    if len(others) > _MOST_IN_A_GROUP:
        yield f"    and {len(others) - _MOST_IN_A_GROUP:,} more, which --format json lists", "dim"


def _heading(finding: Finding, subject: str) -> Line:
    colour = "cyan" if not finding.blocking else "yellow" if finding.suggestion or finding.edit else "red"
    return f"{finding.cause}  {subject}", f"bold {colour}"


def _in_brief(finding: Finding, lead: Finding) -> str:
    """Returns what tells a finding from its group's lead, with its id and any offer."""
    own, leads = ((f.test, f.check, f.target, f.dtype, f.cause.value) for f in (finding, lead))
    names = [escape.shorten(name, 300) for name, other in zip(own, leads, strict=True) if name and name != other]
    remedy = finding.remedy.text if finding.remedy and finding.remedy != lead.remedy else ""
    offers = " ".join(filter(None, (remedy, phrases.edit(finding), _change(finding))))
    return ", ".join([*names, f"id {finding.id}"]) + (offers and f". {offers}")


def _finding(finding: Finding, width: int) -> Iterator[Line]:
    place = f"{finding.file}:{finding.line}" if finding.file and finding.line else finding.file
    facts = (place, finding.test and finding.target, finding.dtype, f"id {finding.id}")
    yield from _wrapped(", ".join(filter(None, facts)), width, "dim")
    # These are `assert_close`'s words without its colons. With them, triage would read this report as another failure.
    yield from _wrapped(phrases.mismatched(finding) and f"Mismatched elements {phrases.mismatched(finding)}", width)
    difference = (
        phrases.greatest_difference(finding) and f"Greatest absolute difference {phrases.greatest_difference(finding)}",
        str(phrases.in_force(finding) or ""),
    )
    yield from _wrapped("; ".join(filter(None, difference)), width)
    yield from _wrapped(phrases.score(finding), width)
    for line in escape.shorten(finding.message, 2000).splitlines()[:_MESSAGE_LINES]:
        command = _ENDS_IN_A_COMMAND.fullmatch(line)
        yield from _wrapped(command[1] if command else line, width)
        if command:  # Alone and without its backticks, which a shell would act on.
            yield f"    {command[2]}", "bold"
    yield from _wrapped(phrases.edit(finding), width, "bold")
    yield from _wrapped(_change(finding), width, "bold")
    yield from _wrapped(" ".join(phrases.remarks(finding)), width)


def _change(finding: Finding) -> str:
    changes = ", ".join(f"{name} {before} -> {after}" for name, before, after in phrases.changes(finding))
    label = "Suggestion" if finding.suggestion else "Candidate, not verified" if finding.candidate else "Change"
    size = phrases.growth(finding) + (", a large increase" if phrases.is_large(finding) else "")
    return changes and f"{label}: {changes}{size and f' ({size})'}"


def _wrapped(text: str, width: int, style: str = "", indent: str = "  ") -> Iterator[Line]:
    """Wraps text without breaking a word, a quoted command or a tolerance, so that they can be copied."""
    wrapper = textwrap.TextWrapper(width, indent, indent, break_long_words=False, break_on_hyphens=False)
    held = _UNBROKEN.sub(lambda found: found[0].replace(" ", "\0"), escape.printable(escape.shorten(text, 4000)))
    return ((line.replace("\0", " "), style) for line in wrapper.wrap(held))


def _next_step(report: Report, groups: Sequence[Group], results: str) -> Iterator[Line]:
    """Yields the command that the user most likely wants next, below a line that introduces it."""
    findings = [finding for group in groups for finding in (group.lead, *group.findings) if not finding.waived]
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
