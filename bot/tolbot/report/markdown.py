"""The report as a pull-request comment: the verdict, the lines to fix, a table that fits a phone, and what to do."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from tolbot.model.findings import Finding, Place, Report
from tolbot.model.node_id import NodeId
from tolbot.report import escape, phrases
from tolbot.report.groups import Group, Row, check_of, groups_of, worst

OPEN_GROUPS = 10
_MOST_OPEN_ROWS = 3
_MOST_TARGETS = 4
_LONGEST_COMMAND = 600
# Gives the address of a line that a finding names, if it has one.
Link = Callable[[Finding, str, int], str | None]


class Cells(NamedTuple):
    """One row of a table, as Markdown. `details` are folded inside the second cell."""

    subject: str
    found: str
    details: str


class Section(NamedTuple):
    """A table below its paragraphs, as Markdown. `fold` is its title if it is folded."""

    paragraphs: list[str]
    fold: str
    rows: list[Cells]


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
    """Renders the report as a comment, dropping details, rows and the last groups until it fits in `limit` bytes.

    `lead`, `steps` and `footer` are the caller's own Markdown. `optional` names the targets that never block.
    """
    targets = sorted({run.target for run in report.runs} | {f.target for f in report.findings if f.target})
    commit = commit or next((run.commit for run in report.runs if run.commit), None)
    heading = [
        f"**{escape.markdown(title or phrases.title(report))}: {phrases.headline(report)}**",
        commit and escape.code(commit[:7]),
        _names(targets, 8),
    ]
    groups, most = groups_of(report), max(limit // 200, OPEN_GROUPS)
    checks = Counter(test for test, _ in {(finding.test, finding.check) for finding in report.findings})
    writer = _Writer(targets, optional, checks, link)
    sections = [writer.section(group, most) for group in groups[:most]]
    opened = min(sum(group.lead.blocking for group in groups) or len(groups), OPEN_GROUPS)
    if report.verdict == "pass" and all(finding.on_base or finding.waived for finding in report.findings):
        opened = 0
    # The groups that are shown, the rows of each, and how many groups and rows of each keep their details.
    shown, rows = min(most, len(groups)), min(most, max((len(group.rows) for group in groups), default=0))
    detailed = max(shown, rows)
    notes = report.notes[:20]
    functions, rest = phrases.unobserved_functions(report, min(OPEN_GROUPS, limit // 5000))
    unobserved = [*(escape.code(escape.shorten(name, 120)) for name in functions), escape.markdown(rest)]
    while True:
        kept = [_trimmed(each, rows, detailed * (number < detailed)) for number, each in enumerate(sections[:shown])]
        text = _template().render(
            heading=" · ".join(filter(None, heading)),
            lead=lead,
            sections=_joined(kept[:opened]),
            folded=_joined(kept[opened:]),
            folded_count=len(kept[opened:]),
            steps=steps,
            commands=_commands(groups[: min(detailed, OPEN_GROUPS)], report),
            left_out=len(report.findings) - sum(len(row) for group in groups[:shown] for row in group.rows[:rows]),
            notes=[escape.markdown(escape.shorten(note, 500)) for note in notes],
            unobserved=list(filter(None, unobserved)) if functions else [],
            tally=phrases.tally(report),
            footer=footer.strip(),
        )
        if len(text.encode()) <= limit or not (shown or notes):
            return text.encode()[:limit].decode(errors="ignore")
        if detailed > OPEN_GROUPS:
            detailed = max(detailed * 2 // 3, OPEN_GROUPS)
        elif rows > 1:  # A large group must not crowd out another bug.
            rows = rows * 3 // 4
        elif shown > OPEN_GROUPS:
            shown = max(shown * 3 // 4, OPEN_GROUPS)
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


def _trimmed(section: Section, shown: int, detailed: int) -> Section:
    """Returns the section with its first `shown` rows, of which the first `detailed` keep their details."""
    bare = [row._replace(details="") for row in section.rows[detailed:shown]]
    return section._replace(rows=section.rows[: min(detailed, shown)] + bare)


def _joined(sections: Sequence[Section]) -> list[Section]:
    """Returns the sections with one table for each run of those that are only a table."""
    joined: list[Section] = []
    for section in sections:
        if joined and not (joined[-1].paragraphs or section.paragraphs):
            joined[-1] = section._replace(rows=joined[-1].rows + section.rows)
        else:
            joined.append(section)
    return joined


class _Writer(NamedTuple):
    """Writes the groups of one report."""

    targets: Sequence[str]
    optional: Collection[str]
    # For each test, how many of its checks have findings.
    checks: Counter[str | None]
    link: Link | None

    def section(self, group: Group, most: int) -> Section:
        """Returns a group's first `most` rows. One with a place or several tests gets paragraphs above them."""
        lead, rows = group.lead, group.rows[:most]
        has_text = bool(lead.places) or group.tests > 1
        # A few tolerances that an approval would accept stay in sight.
        has_change = any(f.edit or (phrases.changes(f) and not f.candidate) for f in group.findings)
        fold = "Tolerances and IDs" if has_change else "Measurements and IDs"
        if not has_text or (has_change and len(group.rows) <= _MOST_OPEN_ROWS):
            fold = ""
        is_named_above = bool(fold) and group.tests == 1
        cells = [
            self._cells(row, lead, is_named_above, bool(number) and check_of(row[0]) == check_of(rows[number - 1][0]))
            for number, row in enumerate(rows)
        ]
        if not has_text:
            return Section([], "", cells)
        name = escape.code(_test_name(lead)) if is_named_above else phrases.plural(group.tests, "test")
        cause = escape.markdown(escape.shorten(phrases.cause(lead), 100))
        heading = [f"**{cause[:1].upper()}{cause[1:]}**{self._status(lead)}", name]
        heading += (
            [self._targets([f for f in group.findings if f.group == lead.group])] if len(self.targets) > 1 else []
        )
        return Section(list(self._paragraphs(" · ".join(heading), lead)), fold, cells)

    def _paragraphs(self, heading: str, lead: Finding) -> Iterator[str]:
        """Yields the heading with the first place's sentence, that line's code, and the other places' sentences."""
        sentences = [self._linked(place, lead) for place in lead.places]
        yield "<br>".join([heading, *sentences[:1]])
        if lead.places and (source := lead.places[0].source):
            yield escape.code_block(escape.printable(escape.shorten(source, 200)), "python")
        if sentences[1:]:
            yield "<br>".join(sentences[1:])

    def _cells(self, row: Row, lead: Finding, is_named_above: bool, is_same_check: bool) -> Cells:
        """Returns the cells for one finding on all its targets, with the numbers of the worst target."""
        finding = worst(row)
        names = [
            escape.code(_test_name(finding)) if finding.test and not is_named_above else "",
            escape.code(escape.shorten(finding.check, 60)) if finding.check and self.checks[finding.test] > 1 else "",
        ]
        ids = " ".join(escape.code(each.id) for each in row)
        cause = escape.markdown(escape.shorten(phrases.cause(finding), 100))
        remedies = [p for p in finding.places[-1:] if finding.remedy and finding.remedy != lead.remedy]
        edits = [Place(edit.file, edit.line, phrases.edit(finding))] if (edit := finding.edit) else []
        found = [
            (f"**{cause}**" if finding.blocking and phrases.hides_a_failure(finding) else cause)
            + self._status(finding),
            "" if finding.test else escape.markdown(escape.shorten(finding.message, 200)),
            *(self._linked(place, finding) for place in (*remedies, *edits)),
            phrases.score(finding),
            _change(finding),
            _sufficient_for_all(row),
            f"Fails on {rate.failed:,} of {rate.tried:,} inputs"
            if (rate := finding.failure_rate) and rate.tried > 1
            else "",
            # A line for each keeps the table narrow.
            f"Mismatched elements {phrases.mismatched(finding)}" if finding.mismatched and finding.total else "",
            (difference := phrases.greatest_difference(finding)) and f"Greatest absolute difference {difference}",
        ]
        subject = [*(["the same check"] if is_same_check else names), self._targets(row), ids]
        return Cells(*map(_cell, (subject, found, list(self._details(row, [*lead.places, *remedies])))))

    def _details(self, row: Row, said: Sequence[Place]) -> Iterator[str]:
        """Yields the check's line, the worst finding's places that are not yet `said`, and the targets' messages."""
        finding = worst(row)
        where = finding.file and finding.line and f"{finding.file}:{finding.line}"
        check = finding.check if self.checks[finding.test] == 1 else None
        yield " at ".join(escape.code(escape.shorten(name, 200)) for name in (check, where) if name)
        yield from (self._linked(place, finding) for place in finding.places if place not in said)
        by_text: dict[str, Row] = defaultdict(list)
        for each in row:
            texts = (" ".join(text.split()) for text in (each.message, " ".join(phrases.remarks(each))))
            by_text["<br>".join(_prose(escape.shorten(text, 700)) for text in texts if text)].append(each)
        for text, alike in list(by_text.items())[: 2 * _MOST_TARGETS]:
            yield f"On {self._targets(alike)}: {text}" if len(by_text) > 1 else text

    def _linked(self, place: Place, finding: Finding) -> str:
        """Escapes a place's sentence as Markdown, with its "file:line" as a link."""
        text = escape.shorten(place.text, 500)
        before, where, after = text.partition(place.where)
        if where and self.link and (address := self.link(finding, place.file, place.line)):
            return f"{_prose(before)}[{escape.code(where)}]({address}){_prose(after)}"
        return _prose(text)

    def _targets(self, findings: Sequence[Finding]) -> str:
        names = sorted({finding.target for finding in findings if finding.target})
        if len(names) == len(self.targets) > 1:
            return "both targets" if len(names) == 2 else "all targets"
        return _names(names, _MOST_TARGETS)

    def _status(self, finding: Finding) -> str:
        optional = " (optional target)" if not finding.blocking and finding.target in self.optional else ""
        return " (accepted)" if finding.waived else " (on the base too)" if finding.on_base else optional


def _test_name(finding: Finding) -> str:
    return escape.shorten(NodeId(finding.test or "").in_file or finding.test or "", 80)


def _cell(lines: Sequence[str]) -> str:
    """Joins lines of Markdown into a table's cell, which a bar would end even inside code."""
    return "<br>".join(filter(None, lines)).replace("|", r"\|")


def _commands(groups: Sequence[Group], report: Report) -> list[tuple[str, str]]:
    """Returns, for each target, a caption with its machine and a code block with a command for each group.

    A command that can't be shown exactly is left out.
    """
    lines: dict[str, dict[str, None]] = defaultdict(dict)
    for group in groups:
        commands = {f.target: f.reproduce for f in reversed(group.findings) if f.reproduce and not f.dropped}
        for target, command in list(reversed(commands.items()))[: 2 * _MOST_TARGETS]:
            if target and len(command) <= _LONGEST_COMMAND and command == escape.printable(command):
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


def _sufficient_for_all(row: Row) -> str:
    """Returns a phrase with the confirmed tolerance that is enough on every target of a row, if there is one."""
    required = [finding.enough for finding in row if finding.enough]
    covering = (f for f in row if f.enough and not any(other.looser_than(f.enough) for other in required))
    return next(map(phrases.sufficient_tolerance, covering), "") if len(required) == len(row) else ""


def _prose(text: str) -> str:
    """Escapes a message as Markdown, but keeps the expressions and commands between backticks as code."""
    parts = text.split("`")
    if len(parts) % 2 == 0 or not all(part.strip() for part in parts[1:-1]):
        return _spaced(text)
    return "".join(escape.code(part) if index % 2 else _spaced(part) for index, part in enumerate(parts))


def _spaced(part: str) -> str:
    """Escapes text as Markdown, but keeps a space at either end."""
    return " " * part.startswith(" ") + escape.markdown(part) + " " * part.endswith(" ")


def _names(names: Sequence[str], most: int) -> str:
    """Lists the first `most` names, escaped, and counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(escape.markdown(escape.shorten(name, 64)) for name in names[:most]) + more
