"""The HTML report, as text and in a real browser."""

import re

import pytest
from msgspec.structs import replace

from support import builders
from support.browser import CHROMIUM, Browser
from support.logs import SAMPLES, report_of
from tolbot.judge.audit.audit import audit
from tolbot.judge.pipeline import judge
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Picture
from tolbot.model.suspects import Suspect
from tolbot.report import charts
from tolbot.report.html import MOST_CHARTED, render_html

HOSTILE = '</title></script><img src=x onerror="document.title=1">`<b>`{{ 7 * 7 }}\u202e'
PICTURE = Picture([(-12, 100), (-8, 60), (-6, 1)], [[0, 0, 0, 36], [0, 0, 1, 36]], "only in the last tile")


def failure(error=0.0324, test=builders.TEST, cause="rounding", picture=PICTURE, **fields):
    diagnosis = builders.diagnosis(cause, spread=[error, error / 2, error / 4])
    stats = builders.stats(error, picture=picture)
    return builders.case(builders.check(error, stats=stats, diagnosis=diagnosis, **fields), id=test)


def two_targets():
    first = builders.results(failure(), failure(9.0, "t.py::test_10", "logic"), failure(10.0, "t.py::test_9", "logic"))
    crashed = builders.case(builders.nonfinite(), id="t.py::test_nan")
    second = builders.results(failure(0.01), crashed, target="h100", machine=builders.machine(chip="h100"))
    return judge([first, second], builders.tolerances())


def rounding():
    return next(finding for finding in two_targets().findings if finding.suggestion)


def test_the_errors_lie_between_the_old_limit_and_the_new():
    chart = charts.distribution(rounding(), (-4, 0))
    ticks = {label: x for x, label in chart.x_ticks}
    old, new = chart.lines
    decade = ticks["0.1"] - ticks["0.01"]
    assert (old.x, new.x) == pytest.approx((ticks["0.01"] - 0.301 * decade, ticks["0.1"] - 0.301 * decade), abs=0.1)
    assert chart.boxes[0].x == ticks["1e-3"]
    assert old.x < chart.boxes[-1].x + chart.boxes[-1].width < new.x
    assert chart.boxes[0].height > chart.boxes[1].height > chart.boxes[2].height > 10


def test_rtol_puts_the_limit_at_the_worst_elements_value():
    (limit,) = charts.limits(replace(rounding(), suggestion=None, atol=1.0, rtol=0.1))
    assert (limit.low, limit.at, limit.high) == pytest.approx((1, 4.34, 5))


def test_a_loosening_shows_the_limit_before_and_after():
    finding = replace(rounding(), suggestion=None, previous=Tolerance(0.001, 0))
    assert [(limit.kind, limit.at) for limit in charts.limits(finding)] == [("old", 0.001), ("new", 0.005)]


def test_the_map_and_the_spread():
    finding = rounding()
    assert charts.mismatch_map(finding) == (4, 2, {4: "M3 0.5h1M3 1.5h1", 1: "M2 1.5h1"})
    heights = [box.height for box in charts.spread(finding, [finding]).boxes]
    full = charts.BOTTOM - charts.TOP
    assert heights == pytest.approx([full * error / 0.05 for error in (0.0324, 0.0162, 0.0081)], abs=0.1)


@pytest.mark.parametrize(
    "picture",
    [Picture([], [], ""), Picture([(-1300, 1), (1240, 2**63 - 1), (0, 0)], [[], [2**63 - 1], [0, 1]], "")],
)
def test_extreme_summaries_draw_finite_charts(picture):
    results = builders.results(failure(1.7e308, picture=picture, atol=0), failure(5e-324, "t.py::b", atol=0))
    drawings = "".join(re.findall(r"<svg.*?</svg>", render_html(judge([results], builders.tolerances())), re.DOTALL))
    assert not re.search(r'(?:x|y|width|height|d)="[^"]*(?:nan|inf)', drawings)
    assert "<rect" in drawings


def test_reports_without_pictures():
    passing = builders.results(builders.case(builders.check(1e-6, atol=0.05, replaced=Tolerance(1e-7, 0))))
    assert ">slack<" in render_html(audit([passing], builders.tolerances(builders.entry())))
    assert "<h1>Accuracy: passed" in render_html(
        judge([builders.results(builders.case(builders.check()))], builders.tolerances())
    )
    assert "<h1>Accuracy: nothing was measured" in render_html(report_of(""))
    triaged = report_of(*(path.read_bytes() for path in SAMPLES))
    assert render_html(triaged).count("<article>") == len(triaged.findings)


def test_a_card_shows_the_targets_where_the_check_passes():
    runs = [
        builders.results(failure()),
        builders.results(builders.case(builders.check(0.00123)), target="h100"),
        builders.results(builders.case(outcome="skipped"), builders.case(builders.check(), id="b"), target="skips"),
    ]
    page = render_html(judge(runs, builders.tolerances()))
    _, passing = re.findall(r"<article>.*?</article>", page, re.DOTALL)
    assert all(words in passing for words in (">passes</span> h100", "0.00123 (expected value 33.4)", "<svg"))
    assert page.count("<tr><td") == 1


def test_a_group_with_a_place_leads_the_page_and_the_table():
    bug = builders.diagnosis("excess", suspects=[Suspect("k.py", 3, None, "kernel", "It is k.py:3.", "y = a < b")])
    tests = [builders.case(builders.failing(diagnosis=bug), id=f"t.py::test_{n}") for n in range(2)]
    page = render_html(judge([builders.results(failure(cause="logic"), *tests)], builders.tolerances()))
    (group,) = re.findall(r'<div class="group">.*?</div>', page, re.DOTALL)
    assert all(words in group for words in ('"#check-1">2 tests', "It is k.py:3.", "y = a &lt; b"))
    assert re.findall(r"<h2>(.*)</h2>", page) == ["t.py::test_0", "t.py::test_1", builders.TEST]


def test_rounding_too_large_to_verify_is_marked():
    test = builders.case(builders.failing(diagnosis=builders.diagnosis(withheld=True)))
    page = render_html(judge([builders.results(test)], builders.tolerances()))
    assert ("too large to verify" in page, "<dt>Candidate" in page, "Suggestion" in page) == (True, True, False)


def test_five_thousand_findings_stay_small_and_are_all_listed():
    picture = Picture([(k, 5) for k in range(-40, -6)], [[(x + y) % 2 for x in range(32)] for y in range(16)], "")
    results = builders.results(*(failure(test=f"t.py::test_{number}", picture=picture) for number in range(5000)))
    page = render_html(judge([results], builders.tolerances()))
    assert (page.count("<tr><td"), page.count("<article>")) == (5000, MOST_CHARTED)
    assert len(page.encode()) < 6e6


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    def show(report, scheme="light"):
        (path := tmp_path / "report.html").write_text(render_html(report), encoding="utf-8")
        browser.open(path, scheme)
        assert [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")] == [path.as_uri()]
        assert not browser.seen("Log.entryAdded") + browser.seen("Runtime.exceptionThrown")

    return show


def test_sorting_and_filtering(browser, show):
    def click(column, shown=None):
        browser.value(f"document.querySelectorAll('th button')[{column}].click()")
        return browser.each(f"tbody td:nth-child({(shown or column) + 1})", "e.firstChild.textContent.split(' ')[0]")

    show(two_targets())
    assert click(4) == ["nan", "10", "9", "0.0324", "0.01"]
    assert click(4) == ["0.01", "0.0324", "9", "10", "nan"]
    assert click(1)[:2] == ["t.py::test_9", "t.py::test_10"]
    assert click(5) == click(5) == ["atol", "atol", "no", "no", "no"]
    assert click(0) == ["logic", "logic", "nonfinite", "rounding", "rounding"]
    browser.value("document.getElementById('filter').focus()")
    browser.call("Input.insertText", text="H100 rounding")
    assert browser.each("tbody tr:not([hidden]) a, section:not([hidden]) h2") == [builders.TEST] * 2


def test_targets_stand_side_by_side_with_level_charts(browser, show):
    show(two_targets())
    place = "[e.getBoundingClientRect().x, e.getBoundingClientRect().y]"
    left, right = (browser.each(f"section:last-of-type article:nth-child({n}) svg", place) for n in (1, 2))
    assert len(left) == 3
    assert [y for _, y in left] == [y for _, y in right]
    assert max(x for x, _ in left) < min(x for x, _ in right)


def test_users_text_stays_text_and_nothing_can_be_fetched(browser, show):
    test = failure(test=HOSTILE, name=HOSTILE, file=HOSTILE, dtype=HOSTILE, picture=replace(PICTURE, where=HOSTILE))
    report = judge([builders.results(test, target=HOSTILE)], builders.tolerances())
    report.notes, report.unobserved, report.findings[0].message = [HOSTILE], [HOSTILE], HOSTILE
    report.findings[0].suspects = [Suspect(HOSTILE, 1, HOSTILE, HOSTILE, HOSTILE, HOSTILE)]
    show(report)
    assert browser.each("h2") == [HOSTILE.replace("\u202e", r"\u202e")]
    assert (browser.each("img, .message b"), len(browser.each("script"))) == ([], 1)
    assert browser.value("fetch('data:,text').then(() => 'fetched', () => 'refused')") == "refused"


def luminance(colour):
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks_for(browser, show, scheme):
    show(two_targets(), scheme)
    grounds = set(map(luminance, browser.each("body, article, th", "getComputedStyle(e).backgroundColor")))
    inks = set(map(luminance, browser.each("body *", "getComputedStyle(e)[e.tagName == 'text' ? 'fill' : 'color']")))
    assert all((ground < 0.1) == (scheme == "dark") for ground in grounds)
    assert min((max(ink, ground) + 0.05) / (min(ink, ground) + 0.05) for ink in inks for ground in grounds) >= 4.5
