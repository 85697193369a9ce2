"""The report as a pull-request comment: the verdict, what to do, a table that fits a phone, and the rest folded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from tolbot.model.causes import Subject
from tolbot.model.findings import Finding, Report
from tolbot.model.node_id import NodeId
from tolbot.model.suspects import Suspect
from tolbot.report import escape, phrases

OPEN_ROWS = 10
_MOST_IN_A_CELL = 4
_MOST_FIXES = 3
_LONGEST_COMMAND = 600
Link = Callable[[Finding, Suspect], str | None]


class Row(NamedTuple):
    """One row of the table: a finding on one or more targets. `cells` and `details` are Markdown."""

    cells: list[str]
    details: list[str]
    # Plain text: for each target, the command that repeats it.
    commands: dict[str, str]


def render_markdown(
    report: Report,
    *,
    title: str | None = None,
    commit: str | None = None,
    lead: Sequence[str] = (),
    steps: Sequence[str] = (),
    footer: str = "",
    optional: Collection[str] = (),
    limit: int = 60_000,
    link: Link | None = None,
) -> str:
    """Renders the report as a comment, dropping rows, mildest first, until it fits in `limit` bytes.

    `lead`, `steps` and `footer` are the caller's own Markdown. `optional` names the targets that never block.
    `link` gives the address of a suspect's line.
    """
    grouped: dict[object, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        grouped[phrases.group_key(finding)].append(finding)
    groups = list(grouped.values())
    targets = sorted({run.target for run in report.runs} | {f.target for f in report.findings if f.target})
    commit = commit or next((run.commit for run in report.runs if run.commit), None)
    heading = [
        f"**{escape.markdown(title or phrases.title(report))}: {phrases.headline(report)}**",
        commit and escape.code(commit[:7]),
        _names(targets, 8),
    ]
    checks = Counter(test for test, _ in {(finding.test, finding.check) for finding in report.findings})
    rows = [
        _row(group, targets, optional, checks[group[0].test] > 1, link)
        for group in groups[: max(limit // 200, OPEN_ROWS)]
    ]
    opened = min(sum(group[0].blocking for group in groups) or len(groups), OPEN_ROWS)
    if report.verdict == "pass" and all(finding.on_base or finding.waived for finding in report.findings):
        opened = 0
    shown, detailed, notes = len(rows), len(rows), report.notes[:20]
    functions, rest = phrases.unobserved_functions(report, min(OPEN_ROWS, limit // 5000))
    unobserved = [*(escape.code(escape.shorten(name, 120)) for name in functions), escape.markdown(rest)]
    fixes = _fixes([group for group in groups if group[0].blocking], link)
    while True:
        text = _template().render(
            heading=" · ".join(filter(None, heading)),
            lead=lead,
            steps=[*fixes[:shown], *steps],
            commands=_commands(rows[: min(detailed, OPEN_ROWS)], report),
            rows=rows[: min(opened, shown)],
            folded=rows[opened:shown],
            details=[line for row in rows[:detailed] for line in row.details],
            left_out=sum(map(len, groups[shown:])),
            notes=[escape.markdown(escape.shorten(note, 500)) for note in notes],
            unobserved=list(filter(None, unobserved)) if functions else [],
            tally=phrases.tally(report),
            footer=footer.strip(),
        )
        if len(text.encode()) <= limit or not (shown or notes):
            return text.encode()[:limit].decode(errors="ignore")
        if detailed > OPEN_ROWS:
            detailed = max(detailed * 2 // 3, OPEN_ROWS)
        elif shown > OPEN_ROWS:
            shown = max(shown * 3 // 4, OPEN_ROWS)
        elif detailed:
            detailed -= 1
        elif shown:
            shown -= 1
        else:
            notes = notes[:-1]


@cache
def _template() -> Template:
    # Markdown, not HTML: each value is escaped before it reaches the template.
    environment = Environment(
        loader=PackageLoader("tolbot.report"), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template("comment.md.j2")


def _fixes(groups: Sequence[Sequence[Finding]], link: Link | None) -> list[str]:
    """Returns the fixes for the worst findings, as list items. Tests that one line of code breaks share an item."""
    tests: dict[str, dict[str, None]] = defaultdict(dict)
    first: dict[str, Finding] = {}
    for group in groups:
        finding = _worst(group)
        if finding.test and (fix := phrases.fix(finding) or _action(finding)):
            tests[fix][_test_name(finding.test)] = None
            first.setdefault(fix, finding)
    lines = []
    for fix, names in sorted(tests.items(), key=lambda item: not first[item[0]].suspects)[:_MOST_FIXES]:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        text = _linked(escape.shorten(fix, 500), first[fix], link)
        lines.append(f"{escape.code(escape.shorten(next(iter(names)), 80))}{more}: {text}")
    return lines


def _linked(text: str, finding: Finding, link: Link | None) -> str:
    """Escapes a sentence as Markdown, with the place of the finding's first suspect as a link."""
    if link and finding.suspects and (address := link(finding, suspect := finding.suspects[0])):
        before, place, after = text.partition(f"{suspect.file}:{suspect.line}")
        if place:
            return f"{_spaced(before)}[{escape.code(place)}]({address}){_spaced(after)}"
    return _prose(text)


def _action(finding: Finding) -> str:
    """Returns what to do about a finding that has no fix in the code, or an empty string."""
    if finding.suggestion:
        return f"Set {', '.join(f'{name} to {after}' for name, _, after in phrases.changes(finding))}."
    if enough := phrases.sufficient_tolerance(finding):
        return f"Tighten the tolerance: {enough}."
    cause = finding.because or finding.cause
    if cause.traits.subject is Subject.COMPARISON and cause.traits.offer is None and finding.file and finding.line:
        return f"Don't widen the tolerance. Fix the code that {finding.file}:{finding.line} checks."
    return ""


def _worst(group: Sequence[Finding]) -> Finding:
    """Returns the finding whose tolerance or error grew most, and then the one with the greatest difference."""
    return max(group, key=lambda f: (float(f.growth or f.error_growth or 0), float(f.max_abs or 0)))


def _test_name(test: str) -> str:
    return NodeId(test).in_file or test


def _row(
    group: Sequence[Finding], targets: Sequence[str], optional: Collection[str], name_check: bool, link: Link | None
) -> Row:
    """Builds the row for one finding on all its targets, with the numbers of the worst target."""
    worst, listed = _worst(group), group[: 2 * _MOST_IN_A_CELL]
    row_targets = sorted({finding.target for finding in group if finding.target})
    everywhere = "both targets" if len(row_targets) == 2 else "all targets"
    subject = [
        _cell_code(_test_name(worst.test), 80) if worst.test else "",
        _cell_code(worst.check, 60) if worst.check and name_check else "",
        everywhere if len(row_targets) == len(targets) > 1 else _names(row_targets, _MOST_IN_A_CELL),
        " ".join(_cell_code(finding.id, 20) for finding in listed),
    ]
    optional_note = " (optional target)" if not worst.blocking and worst.target in optional else ""
    status = " (accepted)" if worst.waived else " (on the base too)" if worst.on_base else optional_note
    cause = escape.markdown(escape.shorten(phrases.cause(worst), 100))
    found = [
        (f"**{cause}**" if worst.blocking and phrases.hides_a_failure(worst) else cause) + status,
        "" if worst.test else escape.markdown(escape.shorten(worst.message, 200)),
        _change(worst),
        _linked(f"At {worst.suspects[0].file}:{worst.suspects[0].line}"[:300], worst, link) if worst.suspects else "",
        _sufficient_for_all(group),
        # A line for each keeps the table narrow.
        f"Mismatched elements {phrases.mismatched(worst)}" if worst.mismatched and worst.total else "",
        phrases.greatest_difference(worst) and f"Greatest absolute difference {phrases.greatest_difference(worst)}",
    ]
    cells = ["<br>".join(filter(None, lines)) for lines in (subject, found)]
    commands = {f.target: f.reproduce for f in listed if f.target and f.reproduce and not f.dropped}
    return Row(cells, [_detail(finding) for finding in listed], commands)


def _commands(rows: Sequence[Row], report: Report) -> list[tuple[str, str]]:
    """Returns, for each target, a caption with its machine and a code block of the commands that reproduce.

    A command that can't be shown exactly is left out.
    """
    lines: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for target, command in row.commands.items():
            if len(command) <= _LONGEST_COMMAND and command == escape.printable(command):
                lines[target][command] = None
    machines = {run.target: f" ({run.machine.name}, torch {run.machine.torch})" for run in report.runs if run.machine}
    return [
        (
            escape.markdown(escape.shorten(f"On {name}{machines.get(name, '')}:", 200)),
            escape.code_block("\n".join(commands), "sh"),
        )
        for name, commands in lines.items()
    ]


def _change(finding: Finding) -> str:
    """Returns the old and new tolerance for a table's cell, with a warning sign if it grows a lot."""
    changes = ", ".join(f"{name} {before} → **{after}**" for name, before, after in phrases.changes(finding))
    size = phrases.growth(finding)
    flag = " ⚠️" if phrases.is_large(finding) else ""
    return changes and f"{'candidate: ' if finding.candidate else ''}{changes}{size and f' ({size})'}{flag}"


def _sufficient_for_all(group: Sequence[Finding]) -> str:
    """Returns a phrase with the confirmed tolerance that is enough on every target of a row, if there is one."""
    required = [finding.enough for finding in group if finding.enough]
    covering = (f for f in group if f.enough and not any(other.looser_than(f.enough) for other in required))
    return next(map(phrases.sufficient_tolerance, covering), "") if len(required) == len(group) else ""


def _detail(finding: Finding) -> str:
    """Returns the finding's item under "Details"."""
    place = finding.file and finding.line and f"{finding.file}:{finding.line}"
    names = (escape.code(escape.shorten(n, 200)) for n in (finding.id, finding.test, finding.check, place) if n)
    target = f" on {_names([finding.target], 1)}" if finding.target else ""
    prose = (finding.message, " ".join(phrases.remarks(finding)))
    lines = (_prose(escape.shorten(" ".join(text.split()), 700)) for text in prose if text.strip())
    return "<br>".join([" · ".join(names) + target, *lines])


def _prose(text: str) -> str:
    """Escapes a message as Markdown, but keeps the expressions and commands between backticks as code."""
    parts = text.split("`")
    if len(parts) % 2 == 0 or not all(part.strip() for part in parts[1:-1]):
        return escape.markdown(text)
    return "".join(escape.code(part) if index % 2 else _spaced(part) for index, part in enumerate(parts))


def _spaced(part: str) -> str:
    """Escapes text as Markdown, but keeps a space at either end."""
    return " " * part.startswith(" ") + escape.markdown(part) + " " * part.endswith(" ")


def _cell_code(text: str, limit: int) -> str:
    return escape.code(escape.shorten(text, limit), in_table=True)


def _names(names: Sequence[str], most: int) -> str:
    """Lists the first `most` names, escaped, and counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(escape.markdown(escape.shorten(name, 64)) for name in names[:most]) + more
