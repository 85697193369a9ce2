"""The report as one self-contained HTML page, whose Content Security Policy keeps it from fetching anything."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tolbot.model.entries import Entry
from tolbot.model.findings import Finding, Passing, Report
from tolbot.model.stats import JsonFloat
from tolbot.report import charts, escape, phrases
from tolbot.report.groups import groups_of

# This many findings get charts, and this many a row.
MOST_CHARTED = 200
MOST_ROWS = 10_000
_LONGEST_TEXT = 2000
_MOST_PASSING = 8


class Card(NamedTuple):
    """One check on every target: its findings, and its statistics on the targets where it passes."""

    anchor: str
    findings: list[Finding]
    passing: list[Finding]


def render_html(report: Report) -> str:
    groups = groups_of(report)
    rows = [finding for group in groups for finding in group.findings][:MOST_ROWS]
    cards = _cards(rows)
    style, script = _asset("report.css"), _asset("report.js")
    policy = f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {_hash(style)}"
    return (
        _environment()
        .get_template("report.html.j2")
        .render(
            report=report,
            placed=[group for group in groups if group.lead.places][:MOST_CHARTED],
            rows=rows,
            cards=cards,
            anchors={id(finding): card.anchor for card in cards for finding in card.findings},
            policy=f"{policy}; script-src {_hash(script)}",
            style=Markup(style),
            script=Markup(script),
        )
    )


def _cards(findings: Sequence[Finding]) -> list[Card]:
    """Groups the findings by check, until about `MOST_CHARTED` of them have a card."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[(finding.test, finding.check) if finding.test else finding.id].append(finding)
    cards, room = [], MOST_CHARTED
    for number, group in enumerate(groups.values(), 1):
        if room <= 0:
            break
        ordered = sorted(group[:MOST_CHARTED], key=lambda finding: finding.target or "")
        passing = next((finding.passes_on for finding in group if finding.passes_on), [])[:_MOST_PASSING]
        cards.append(Card(f"check-{number}", ordered, [_as_finding(check, group[0]) for check in passing]))
        room -= len(group)
    return cards


def _as_finding(passing: Passing, beside: Finding) -> Finding:
    """Wraps a passing check in a `Finding`, which is what the charts read. Its cause is never shown."""
    stats = passing.stats
    fields: dict[str, Any] = {"target": passing.target, "dtype": passing.dtype, **passing.tolerance.fields()}
    if stats:
        fields |= {"max_abs": stats.max_abs, "max_rel": stats.max_rel, "rmse": stats.rmse, "ref_rmse": stats.ref_rmse}
    return Finding(id="", test=beside.test, cause=beside.cause, message="", stats=stats, **fields)


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tolbot.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals |= {"phrases": phrases, "charts": charts}
    environment.filters |= {"order": _order, "entry_json": _entry_json, "identity": id}
    return environment


def _printable(value: object) -> object:
    """Formats and shortens each value that the template prints, before it is escaped."""
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(escape.printable, escape.shorten(value, _LONGEST_TEXT).split("\n")))
    return "" if value is None else value


def _order(value: JsonFloat | None) -> str:
    """Returns the number that a cell sorts by, as JavaScript reads it. NaN sorts as infinity."""
    if value is None:
        return ""
    return repr(float(value)) if math.isfinite(float(value)) else "Infinity"


def _entry_json(entry: Entry) -> str:
    return json.dumps(msgspec.to_builtins(entry), indent=2, ensure_ascii=False)


def _asset(name: str) -> str:
    return (files("tolbot.report") / "templates" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """Returns the hash by which the Content Security Policy allows an inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
