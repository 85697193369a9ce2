"""The report as a pull-request comment: the verdict, a short table, and the rest folded."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from tolbot.model.causes import Subject
from tolbot.model.findings import Finding, Report
from tolbot.report import escape, wording

OPEN_ROWS = 10
_MOST_IN_A_CELL = 4


class Row(NamedTuple):
    """One finding on one or more targets. Every field is Markdown."""

    cells: list[str]
    details: list[str]


def render_markdown(
    report: Report, *, footer: str = "", limit: int = 60_000, commit: str | None = None, title: str | None = None
) -> str:
    """`footer` is the caller's own Markdown. Rows are dropped, mildest first, until all fits in `limit` bytes."""
    grouped: dict[object, list[Finding]] = defaultdict(list)
    for finding in report.findings:
        grouped[wording.sameness(finding)].append(finding)
    groups = list(grouped.values())
    targets = sorted({run.target for run in report.runs} | {f.target for f in report.findings if f.target})
    commit = commit or next((run.commit for run in report.runs if run.commit), None)
    heading = [
        f"**{title or wording.title(report)}: {wording.headline(report)}**",
        commit and escape.code(commit[:7]),
        _names(targets, 8),
    ]
    rows = [_row(group, targets) for group in groups[: max(limit // 200, OPEN_ROWS)]]
    opened = min(sum(group[0].blocking for group in groups) or len(groups), OPEN_ROWS)
    if report.verdict == "pass" and all(finding.on_base or finding.waived for finding in report.findings):
        opened = 0
    shown, detailed, notes = len(rows), len(rows), report.notes[:20]
    functions, rest = wording.unobserved(report, min(OPEN_ROWS, limit // 5000))
    unobserved = [*(escape.code(escape.shorten(name, 120)) for name in functions), escape.markdown(rest)]
    while True:
        text = _template().render(
            heading=" · ".join(filter(None, heading)),
            rows=rows[: min(opened, shown)],
            folded=rows[opened:shown],
            details=[line for row in rows[:detailed] for line in row.details],
            left_out=sum(map(len, groups[shown:])),
            notes=[escape.markdown(escape.shorten(note, 500)) for note in notes],
            unobserved=list(filter(None, unobserved)) if functions else [],
            tally=wording.tally(report),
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


def _row(group: Sequence[Finding], targets: Sequence[str]) -> Row:
    worst = max(group, key=lambda f: (float(f.growth or f.error_growth or 0), float(f.max_abs or 0)))
    own = sorted({finding.target for finding in group if finding.target})
    everywhere = "both" if len(own) == 2 else "all"
    name = worst.test and (worst.test.partition("::")[2] or worst.test)
    subject = [_cell_code(name, 80) if name else "", _cell_code(worst.check, 60) if worst.check else ""]
    status = " (accepted)" if worst.waived else " (on the base too)" if worst.on_base else ""
    cause = escape.markdown(escape.shorten(wording.cause(worst), 100))
    cells = [
        "<br>".join(filter(None, subject)) or escape.markdown(escape.shorten(worst.message, 120)),
        everywhere if len(own) == len(targets) > 1 else _names(own, _MOST_IN_A_CELL),
        wording.mismatched(worst),
        wording.greatest(worst),
        (f"**{cause}**" if worst.blocking and wording.hides_a_failure(worst) else cause) + status,
        "<br>".join(filter(None, (_change(worst), _enough(group)))),
        " ".join(_cell_code(finding.id, 20) for finding in group[: 2 * _MOST_IN_A_CELL]),
    ]
    return Row(cells, [_detail(finding) for finding in group[: 2 * _MOST_IN_A_CELL]])


def _change(finding: Finding) -> str:
    changes = ", ".join(f"{name} {before} → **{after}**" for name, before, after in wording.changes(finding))
    if not changes:
        return "no change" if finding.cause.traits.subject is Subject.COMPARISON else ""
    size = wording.growth(finding)
    flag = " ⚠️" if wording.is_large(finding) else ""
    return f"{'candidate: ' if finding.candidate else ''}{changes}{size and f' ({size})'}{flag}"


def _enough(group: Sequence[Finding]) -> str:
    """A row's value has to do on each of its targets."""
    needs = [finding.enough for finding in group if finding.enough]
    whole = (f for f in group if f.enough and not any(other.looser_than(f.enough) for other in needs))
    return next(map(wording.enough, whole), "") if len(needs) == len(group) else ""


def _detail(finding: Finding) -> str:
    place = finding.file and finding.line and f"{finding.file}:{finding.line}"
    names = (escape.code(escape.shorten(n, 200)) for n in (finding.id, finding.test, finding.check, place) if n)
    target = f" on {_names([finding.target], 1)}" if finding.target else ""
    prose = (finding.message, " ".join(wording.remarks(finding)))
    lines = (_prose(escape.shorten(" ".join(text.split()), 700)) for text in prose if text.strip())
    return "<br>".join([" · ".join(names) + target, *lines])


def _prose(text: str) -> str:
    """Messages put expressions and commands between backticks; those stay code."""
    parts = text.split("`")
    if len(parts) % 2 == 0 or not all(part.strip() for part in parts[1:-1]):
        return escape.markdown(text)
    return "".join(escape.code(part) if index % 2 else _spaced(part) for index, part in enumerate(parts))


def _spaced(part: str) -> str:
    return " " * part.startswith(" ") + escape.markdown(part) + " " * part.endswith(" ")


def _cell_code(text: str, limit: int) -> str:
    return escape.code(escape.shorten(text, limit), in_table=True)


def _names(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(escape.markdown(escape.shorten(name, 64)) for name in names[:most]) + more
