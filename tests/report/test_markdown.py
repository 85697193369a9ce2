"""The comment, as GitHub's own Markdown library renders it."""

import re
from xml.etree import ElementTree

import pytest
from cmarkgfm import github_flavored_markdown_to_html
from cmarkgfm.cmark import Options
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.builders import case, check, diagnosis, entry, failing, machine, results, tolerances
from tolbot.judge.pipeline import judge
from tolbot.model.results import Failure, Metric
from tolbot.model.spans import Parting, Remedy
from tolbot.report import escape
from tolbot.report.markdown import render_markdown


def page(markdown):
    html = github_flavored_markdown_to_html(markdown, options=Options.CMARK_OPT_UNSAFE)
    return ElementTree.fromstring(f"<body>{html.replace('<br>', '<br/>')}</body>")


def rows(element):
    return [["".join(cell.itertext()) for cell in row] for row in element.findall("table/tbody/tr")]


def lines(element):
    """Returns the lines of each row's second cell."""
    cells = (ElementTree.tostring(row[1], "unicode") for row in element.findall("table/tbody/tr"))
    return [
        ["".join(part.itertext()) for part in ElementTree.fromstring(f"<r>{cell.replace('<br />', '</td><td>')}</r>")]
        for cell in cells
    ]


def comment(*runs, **options):
    return render_markdown(judge(runs, tolerances()), **options)


def test_the_verdict_comes_first_then_the_worst_finding_and_targets_share_a_row():
    bug = case(failing("logic"), id="t.py::test_layer_norm[fp16]")
    runs = [results(case(failing()), bug), results(bug, target="ascend", machine=machine(chip="ascend910b1"))]
    report = judge(runs, tolerances())
    body = page(render_markdown(report, steps=["Accept with `/approve-tolerances 7c1e`."]))
    first, second = rows(body)
    assert "".join(body[0].itertext()) == (
        "Accuracy: 1 failure that isn't rounding, 1 tolerance change to review · 4f2a9c1 · a100-tf32, ascend"
    )
    assert [element.tag for element in body[:3]] == ["p", "ul", "table"]
    assert body[1][-1].find("code").text == "/approve-tolerances 7c1e"
    ids = [finding.id for finding in report.findings]
    assert first[0] == f"test_layer_norm[fp16]both targets{ids[0]} {ids[1]}"
    assert second[0] == f"test_conv3d[same]a100-tf32{ids[2]}"
    numbers = ["Mismatched elements 161 / 288", "Greatest absolute difference 0.0324 (expected value 33.4)"]
    assert lines(body) == [
        ["not rounding: differs in float64 too", *numbers],
        ["TF32 rounding", "atol 0.005 → 0.05 (10×) ⚠️", *numbers],
    ]


def test_the_fix_leads_a_remedy_before_a_divergence_before_an_offer():
    divergence, remedy = Parting("norm", "layers.py", 2), Remedy("layers.py", 9, "Sum in float32 at layers.py:9.")
    tests = [
        *(case(failing(diagnosis=diagnosis("logic", parts_at=divergence)), id=f"t.py::a{n}") for n in range(3)),
        case(failing(diagnosis=diagnosis(remedy=remedy, parts_at=divergence)), id="t.py::b"),
        case(failing(), id="t.py::c"),
    ]
    assert ["".join(item.itertext()) for item in page(comment(results(*tests)))[1]] == [
        "a0 and 2 more: Actual and expected first differ at norm, layers.py:2.",
        "b: Sum in float32 at layers.py:9.",
        "c: Set atol to 0.05.",
    ]


def test_a_bug_with_no_known_place_still_comes_first_and_checks_of_one_test_are_told_apart():
    body = page(comment(results(case(failing(name="first"), failing("logic", name="second")))))
    assert "".join(body[1][0].itertext()).endswith("Fix the code that tests/test_conv.py:12 checks.")
    assert [row[0].findall("code")[1].text for row in body.findall("table/tbody/tr")] == ["second", "first"]


def test_the_command_that_repeats_a_finding_is_folded_under_its_machine():
    report = judge([results(case(failing()), seed=7)], tolerances())
    (fold,) = [part for part in page(render_markdown(report)).findall("details") if part[0].text == "Reproduce"]
    assert fold.find("p").text == "On a100-tf32 (NVIDIA A100, torch 2.13.0):"
    assert fold.find("pre/code").text == f"{report.findings[0].reproduce}\n"


def test_what_a_bump_covers_is_in_its_row_and_the_details():
    head = results(case(check(0.0324, atol=0.5, diagnosis=diagnosis())))
    body = page(render_markdown(judge([head], tolerances(), base=[results(case(failing()))])))
    assert "100× looser; the cause is TF32 rounding; 0.05 would do." in "".join(body.find("details").itertext())
    assert lines(body)[0][:3] == ["loosened for TF32 rounding", "atol 0.005 → 0.5 (100×) ⚠️", "0.05 would do"]


def test_what_would_do_in_a_shared_row_does_on_every_target():
    def on(target, required):
        return results(case(check(0.01, atol=0.5, diagnosis=diagnosis(proposed=required))), target=target)

    base = [results(case(check(0.004)), target=target) for target in "ab"]
    body = page(render_markdown(judge([on("a", 0.02), on("b", 0.07)], tolerances(), base=base)))
    assert lines(body)[0][2] == "0.07 would do"


@pytest.mark.parametrize(
    ("covered", "headline", "cell"),
    [
        (diagnosis("logic"), "a failure that isn't rounding", "loosening hides a difference that isn't rounding"),
        (None, "an unverified failure", "loosening hides an unverified failure"),
        (diagnosis(withheld=True), "an unverified failure", "loosened for TF32 rounding, too large to verify"),
    ],
)
def test_a_loosening_over_anything_but_rounding_leads_the_comment(covered, headline, cell):
    head = results(case(check(0.0324, atol=0.5, diagnosis=covered)))
    body = page(render_markdown(judge([head], tolerances(), base=[results(case(check()))])))
    assert body[0][0].text == f"Accuracy: 1 loosening that hides {headline}, 1 check that lost accuracy"
    assert [row[0] for row in lines(body)] == [cell, "drift: the error grew 32×"]


def test_a_candidate_does_not_share_a_row_with_a_suggestion():
    withheld = case(failing(diagnosis=diagnosis(withheld=True)))
    body = page(comment(results(case(failing())), results(withheld, target="h100", machine=machine(chip="h100"))))
    assert [row[1].startswith("candidate") for row in lines(body)] == [False, True]


def test_an_error_is_named_in_its_row():
    body = page(comment(results(case(failure=Failure(kind="exception", message="OSError: no weights\nmore")))))
    assert (body[0][0].text, lines(body)[0][0]) == ("Accuracy: 1 error", "error: OSError: no weights")


def test_failures_that_the_base_has_are_folded():
    runs = [results(case(failing("logic")))]
    body = page(render_markdown(judge(runs, tolerances(), base=runs)))
    assert body[0][0].text == "Accuracy: passed, with 1 finding that the base branch has too"
    assert (len(rows(body)), len(rows(body.find("details")))) == (0, 1)


def test_a_clean_report_has_no_table():
    assert "|" not in comment(results(case(check())))


@pytest.fixture(scope="module")
def crowded():
    tests = (case(failing(name="名" * 300), id=f"t.py::test_{i}_{'<' * 300}") for i in range(4999))
    return judge([results(*tests, case(failing("logic"), id="z.py::test_worst"))], tolerances())


@pytest.mark.parametrize("limit", [60_000, 8_000, 1_500])
def test_5000_findings_fit_and_keep_the_worst_and_the_footer(crowded, limit):
    text = render_markdown(crowded, footer="THE END", limit=limit)
    body = page(text)
    listed = len(rows(body)) + sum(len(rows(folded)) for folded in body.findall("details"))
    assert len(text.encode()) <= limit
    assert text.endswith("THE END\n")
    assert rows(body)[0][0].startswith("test_worst")
    assert len(rows(body)) <= 10
    assert f"{5000 - listed:,} more left out" in text


PIECES = [*"`|\\*_[]<>!#~&$-+ \n\r\t:a1.", "``", "@team", "#12", "<!--", "</details>", "<img src=x>", "&amp;"]
PIECES += ["[x](y)", "https://a.example", "www.a.example", "a@b.example", "    ", "1. ", "```", "\u202e", "\x1b[2J"]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join).filter(str.strip)
TAGS = {
    "body",
    "p",
    "strong",
    "code",
    "table",
    "thead",
    "tbody",
    "tr",
    "th",
    "td",
    "br",
    "details",
    "summary",
    "ul",
    "li",
    "pre",
}


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(TEXT)
@example("a\\|b")
@example("`a``b`")
@example("`a\\`<b>")
def test_users_text_stays_text(text):
    advised = diagnosis(explanation=text, advice=f"Try {text}", precision=text, fallbacks=[text])
    failed = case(failing(name=text, file=text, diagnosis=advised), id=f"t.py::{text}", metrics=[Metric(text, 1, 1)])
    broken = case(id=text, failure=Failure(kind="exception", message=text), nondeterministic_ops=[text])
    racy = case(check(), id="racy", unrepeatable=text)
    run = results(failed, broken, racy, target=text, commit=text, problem=text)
    file = tolerances(entry(test="racy", waive="nondeterministic", reason=text))
    body = page(render_markdown(judge([run], file)))
    assert {element.tag for element in body.iter()} <= TAGS
    assert [element.tag for element in body] == ["p", "ul", "table", *["details"] * (len(body) - 4), "p"]
    assert len(list(body.iter("strong"))) == 2
    assert all(re.fullmatch("[0-9a-f]{10}", row[0][-1].text) for row in body.findall("table/tbody/tr"))
    assert body.findall("table/tbody/tr")[2].find("td/code").text == escape.shorten(escape.printable(text), 80)
    prose = [part for e in body.iter() for part in (e.tail, e.tag != "code" and e.text) if part]
    assert not re.search(r"@\w|#\d", " ".join(prose))


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(TEXT)
def test_escaped_prose_reads_as_it_was_written(text):
    (paragraph,) = page(escape.markdown(text))
    assert (paragraph.tag, len(paragraph)) == ("p", 0)
    assert paragraph.text.replace("\u200b", "") == escape.printable(text).strip()


def test_a_code_block_cannot_be_closed_from_inside():
    (block,) = page(escape.code_block("a\n```\n<b>", "diff"))
    assert block.find("code").text == "a\n```\n<b>\n"
