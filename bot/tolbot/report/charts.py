"""The geometry of the HTML report's charts, in the units of their SVG view boxes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tolbot.model.entries import Tolerance
from tolbot.model.findings import Finding
from tolbot.model.stats import Stats
from tolbot.report import phrases

LEFT, RIGHT, TOP, BOTTOM = 44, 348, 8, 112
SHADES = 4


class Limit(NamedTuple):
    """A tolerance as a chart draws it.

    `rtol` makes the limit differ from element to element: `at` is the limit of the element with the greatest absolute
    difference, and `low` to `high` is the range over all elements.
    """

    kind: str
    label: str
    at: float
    low: float
    high: float


class Box(NamedTuple):
    """A rectangle. `kind` is its CSS class, and `title` its tooltip."""

    kind: str
    x: float
    y: float
    width: float
    height: float
    title: str = ""


class Chart(NamedTuple):
    """The shapes of a bar chart. Lines are boxes with no width or no height. Ticks are (position, label)."""

    boxes: list[Box]
    lines: list[Box]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    legend: list[tuple[str, str]]


class Map(NamedTuple):
    """A heat map of where a tensor's mismatched elements are."""

    columns: int
    rows: int
    # An SVG path for each shade.
    paths: dict[int, str]


def limits(finding: Finding) -> list[Limit]:
    """Returns the old and the new tolerance to draw: before and after a loosening, or the current one and the offer."""
    offer, in_force = finding.suggestion or finding.candidate, phrases.in_force(finding)
    if finding.previous and not offer:
        named = [("old", "before", finding.previous), ("new", "now", in_force)]
    else:
        label = "suggested" if finding.suggestion else "candidate"
        named = [("old", "current", in_force), ("new", label, offer.tolerance if offer else None)]
    return [_limit(kind, label, tolerance, finding.stats) for kind, label, tolerance in named if tolerance]


def _limit(kind: str, label: str, tolerance: Tolerance, stats: Stats | None) -> Limit:
    label = f"{label}: {tolerance}"
    if tolerance.multiplier is not None:
        return Limit(kind, label, *[tolerance.multiplier] * 3)
    worst = abs(stats.abs_at.expected) if stats and stats.abs_at else 0
    at, low, high = (
        tolerance.atol + tolerance.rtol * value for value in (worst, 0, stats.expected_max if stats else 0)
    )
    return Limit(kind, label, at, low, high)


def _drawable(value: float) -> bool:
    """Returns whether the value can be placed on a log axis."""
    return 1e-300 < value < 1e300


def _bins(finding: Finding) -> list[tuple[int, int]]:
    """Returns the non-empty bins of the finding's histogram, as in `Picture.histogram`."""
    picture = finding.stats and finding.stats.picture
    return [(k, count) for k, count in picture.histogram if count] if picture else []


def _error_limits(finding: Finding) -> list[Limit]:
    """Returns the limits that can be drawn on an axis of absolute differences.

    Without the values, a limit with `rtol` cannot be placed. A multiplier is not a limit on one element.
    """
    offer = finding.suggestion or finding.candidate
    if finding.multiplier is not None or (not finding.stats and (finding.rtol or (offer and offer.rtol))):
        return []
    return limits(finding)


def shared_axis_range(findings: Sequence[Finding]) -> tuple[int, int]:
    """Returns the lowest and highest power of ten for an axis that charts side by side can share."""
    powers: list[float] = []
    for finding in findings:
        values = (float(finding.max_abs or 0), *(limit.at for limit in _error_limits(finding)))
        powers += [math.log10(value) for value in values if _drawable(value)]
        powers += [(k + 0.5) / 4 for k, _ in _bins(finding)]
    return math.floor(min(powers, default=0) - 0.1), math.ceil(max(powers, default=0) + 0.1)


def distribution(finding: Finding, span: tuple[int, int]) -> Chart | None:
    """Builds a histogram of absolute differences, on two log axes so that one outlier shows beside a million others."""
    bins, shown, greatest = _bins(finding), _error_limits(finding), float(finding.max_abs or 0)
    if not phrases.has_differences(finding) or not (bins or (shown and _drawable(greatest))):
        return None
    low, high = span
    top = max((math.log10(count) for _, count in bins), default=0) + 0.5

    def x(power: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(max((power - low) / (high - low), 0), 1), 1)

    def place(value: float) -> float:
        return x(math.log10(value)) if value > 0 else LEFT

    def y(count: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log10(count) + 0.5) / top, 1)

    boxes = []
    for k, count in bins:
        title = f"{count:,} from {10 ** min(k / 4, 308):.2g} to {10 ** min((k + 1) / 4, 308):.2g}"
        # The last bar ends at the greatest difference, or it would seem to cross a limit that it meets.
        right = min(x((k + 1) / 4), place(greatest) if _drawable(greatest) else RIGHT)
        left = min(x(k / 4), right - 2)
        boxes.append(Box("bar", left, y(count), right - left, BOTTOM - y(count), title))
    boxes += [_full_height_box(f"band {s.kind}", place(s.low), place(s.high)) for s in shown if s.high > s.low]
    lines = [_full_height_box(limit.kind, place(limit.at), place(limit.at)) for limit in shown]
    legend = [(limit.kind, limit.label) for limit in shown]
    legend += [("band", "range of atol + rtol × |expected|")] * any(limit.high > limit.low for limit in shown)
    if not bins:
        lines.append(_full_height_box("worst", place(greatest), place(greatest)))
        legend.append(("worst", f"greatest absolute difference: {greatest:.3g}"))
    x_ticks = [(x(power), _power_label(power)) for power in range(high, low - 1, -math.ceil((high - low) / 7))]
    counts = [10**power for power in range(0, int(top - 0.5) + 1, math.ceil(top / 4))] if bins else []
    return Chart(boxes, lines, x_ticks, [(y(count), _count_label(count)) for count in counts], legend)


def _full_height_box(kind: str, left: float, right: float) -> Box:
    """Returns a box of the chart's full height."""
    return Box(kind, left, TOP, right - left, BOTTOM - TOP)


def _power_label(power: int) -> str:
    return f"{10.0**power:g}" if -2 <= power <= 3 else f"1e{power}"


def _count_label(count: int) -> str:
    return f"{count:,}" if count <= 1000 else f"1e{len(str(count)) - 1}"


def spread(finding: Finding, group: Sequence[Finding]) -> Chart | None:
    """Builds a bar chart of the greatest absolute difference on each input, on the scale of the whole group."""
    values = finding.diagnosis.spread if finding.diagnosis else []
    heights = [limit.at for other in group for limit in limits(other)]
    heights += [value for other in group if other.diagnosis for value in other.diagnosis.spread]
    top = max(filter(_drawable, heights), default=0)
    if len(values) < 2 or not top:
        return None
    step = (RIGHT - LEFT) / len(values)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(value / top, 1), 1)

    boxes = [
        Box("bar" if index else "bar first", LEFT + step * (index + 0.15), y(v), step * 0.7, BOTTOM - y(v), f"{v:.3g}")
        for index, v in enumerate(values)
    ]
    lines = [Box(limit.kind, LEFT, y(limit.at), RIGHT - LEFT, 0) for limit in limits(finding)]
    x_ticks = [(round(LEFT + step * (index + 0.5), 1), str(index + 1)) for index in (0, len(values) - 1)]
    y_ticks = [(y(value), f"{value:.2g}") for value in (0, top / 2, top)]
    legend = [("first", "the test's own input"), *((s.kind, s.label.partition(":")[0]) for s in limits(finding))]
    return Chart(boxes, lines, x_ticks, y_ticks, legend)


def history(finding: Finding) -> Chart | None:
    """Builds a plot of a score's values on the default branch, then this run's, against its limits."""
    score = finding.score
    if not (score and score.history and isinstance(score.value, float)):
        return None
    old, new = (score.previous, score.limits) if score.previous else (score.limits, score.proposed)
    named = [("old", "before" if score.previous else "limit", old), ("new", "now" if score.previous else "edit", new)]
    drawn = [(kind, at) for kind, _, each in named if each for at in (each.low, each.high) if at is not None]
    values = [*(past.value for past in score.history), score.value]
    low, high = (pick(*values, *(at for _, at in drawn)) for pick in (min, max))
    if not _drawable(high - low):
        return None
    step = (RIGHT - LEFT) / len(values)

    def y(value: float) -> float:
        return round(BOTTOM - 5 - (BOTTOM - TOP - 10) * (value - low) / (high - low), 1)

    def dot(index: int, kind: str, title: str) -> Box:
        return Box(kind, round(LEFT + step * (index + 0.5) - 2, 1), y(values[index]) - 2, 4, 4, title)

    boxes = [dot(i, "bar", f"{past.value:.6g} at {(past.commit or '?')[:7]}") for i, past in enumerate(score.history)]
    boxes.append(dot(len(score.history), "bar first", f"{score.value:.6g} in this run"))
    lines = [Box(kind, LEFT, y(at), RIGHT - LEFT, 0) for kind, at in drawn]
    commits = [past.commit for past in score.history]
    marked = commits.index(score.step) if score.step and score.step in commits else 0
    x_ticks = [(round(LEFT + step * (marked + 0.5), 1), (commits[marked] or "")[:7])]
    legend = [("first", "this run"), *((kind, f"{label}: {each}") for kind, label, each in named if each)]
    return Chart(boxes, lines, x_ticks, [(y(value), f"{value:.3g}") for value in (low, high)], legend)


def mismatch_map(finding: Finding) -> Map | None:
    """Builds the heat map, where a cell's shade shows what fraction of its elements mismatch."""
    grid = finding.stats.picture.grid if finding.stats and finding.stats.picture else []
    if not finding.stats or not any(map(any, grid)):
        return None
    columns = max(map(len, grid))
    cell = max(finding.stats.total / (columns * len(grid)), 1)
    paths: dict[int, str] = defaultdict(str)
    for y, row in enumerate(grid):
        for shade, x, length in _runs([min(math.ceil(SHADES * count / cell), SHADES) for count in row]):
            paths[shade] += f"M{x} {y}.5h{length}"
    return Map(columns, len(grid), paths)


def _runs(shades: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yields (shade, start, length) for each run of equally shaded cells in a row, apart from the blank ones."""
    start = 0
    for shade, cells in groupby(shades):
        length = len(list(cells))
        if shade:
            yield shade, start, length
        start += length
