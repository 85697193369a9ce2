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
from tolbot.model.spans import Edit, Remedy
from tolbot.model.suspects import Suspect
from tolbot.report import escape
from tolbot.report.markdown import render_markdown


def page(markdown):
    html = github_flavored_markdown_to_html(markdown, options=Options.CMARK_OPT_UNSAFE)
    return ElementTree.fromstring(f"<body>{html.replace('<br>', '<br/>')}</body>")


def rows(element):
    return [["".join(cell.itertext()) for cell in row] for row in element.findall("table/tbody/tr")]


def lines(element):
    """Returns the lines of each row's second cell, without its details."""
    cells = (ElementTree.tostring(row[1], "unicode") for row in element.findall("table/tbody/tr"))
    cells = (re.sub("<details>.*</details>", "", cell) for cell in cells)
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
    assert [element.tag for element in body[:3]] == ["p", "table", "ul"]
    assert body[2][-1].find("code").text == "/approve-tolerances 7c1e"
    ids = [finding.id for finding in report.findings]
    assert first[0] == f"test_layer_norm[fp16]both targets{ids[0]} {ids[1]}"
    assert second[0] == f"test_conv3d[same]a100-tf32{ids[2]}"
    numbers = ["Mismatched elements 161 / 288", "Greatest absolute difference 0.0324 (expected value 33.4)"]
    assert lines(body) == [
        ["not rounding: differs in float64 too", *numbers],
        ["TF32 rounding", "atol 0.005 → 0.05 (10×) ⚠️", *numbers],
    ]


def text_of(element):
    return "".join(element.itertext())


def test_one_bug_is_said_once_with_its_line_and_every_id_is_folded_below():
    suspects = [Suspect("norm.py", 3, None, "repair", "With 0 at norm.py:3, both sides agree.", "v = x.var(1)")]
    suspects.append(Suspect("norm.py", 7, None, "changed", "Or look at norm.py:7."))
    tests = [case(failing(diagnosis=diagnosis("logic", suspects=suspects)), id=f"t.py::t[{n}]") for n in range(12)]
    report = judge([results(*tests, case(failing("logic"), id="a.py::lost"), target=t) for t in "ab"], tolerances())
    text = render_markdown(report, link=lambda finding, file, line: f"https://x.invalid/{file}#L{line}")
    headline, bug, source, other, fold, caption, table, reproduce, _ = page(text)
    assert headline[0].text == "Accuracy: 2 failures that aren't rounding (13 tests)"
    assert text_of(bug) == f"Not rounding: differs in float64 too · 12 tests · both targets{suspects[0].text}"
    assert [part.find("a").get("href") for part in (bug, other)] == [f"https://x.invalid/norm.py#L{n}" for n in (3, 7)]
    assert (text_of(source), len(rows(fold)), text.count("both sides agree")) == ("v = x.var(1)\n", 12, 1)
    assert (text_of(caption), table.find("tbody/tr/td/code").text) == ("Other findings", "lost")
    assert [text.count(finding.id) for finding in report.findings] == [1] * 26
    assert [text.count(f"`t[{n}]`") for n in range(12)] == [1] * 12
    assert [len(text_of(block).splitlines()) for block in reproduce.iter("pre")] == [2, 2]


def test_a_remedy_comes_before_the_tolerance_which_stays_in_sight():
    remedy = Remedy("layers.py", 9, "Sum in float32 at layers.py:9.", "total += x")
    report = judge([results(case(failing(diagnosis=diagnosis(remedy=remedy))))], tolerances())
    report.findings[0].edit = Edit("t.py", 4, "0.1", "0.2")
    body = page(render_markdown(report))
    assert [text_of(part) for part in body[1:3]] == [f"TF32 rounding · 1 test{remedy.text}", "total += x\n"]
    assert lines(body)[0][1:3] == ["Change 0.1 to 0.2 at t.py:4.", "atol 0.005 → 0.05 (10×) ⚠️"]


def test_checks_of_one_test_are_told_apart():
    body = page(comment(results(case(failing(name="first"), failing("logic", name="second")))))
    assert [row[0].findall("code")[1].text for row in body.findall("table/tbody/tr")] == ["second", "first"]


def test_a_large_group_does_not_crowd_out_the_others():
    bug = diagnosis("logic", suspects=[Suspect("k.py", 1, None, "repair", "It is k.py:1.")])
    tests = (case(failing(diagnosis=bug), id=f"t.py::test_{n}") for n in range(1000))
    text = comment(results(*tests, case(failing())), limit=20_000)
    body = page(text)
    assert len(text.encode()) <= 20_000
    assert ("1,000 tests" in text_of(body[1]), lines(body)[0][0]) == (True, "TF32 rounding")
    assert f"{1000 - len(rows(body.find('details'))):,} more left out" in text


def test_the_command_that_repeats_a_finding_is_folded_under_its_machine():
    report = judge([results(case(failing()), seed=7)], tolerances())
    (fold,) = [part for part in page(render_markdown(report)).findall("details") if part[0].text == "Reproduce"]
    assert fold.find("p").text == "On a100-tf32 (NVIDIA A100, torch 2.13.0):"
    assert fold.find("pre/code").text == f"{report.findings[0].reproduce}\n"


def test_what_a_bump_covers_is_in_its_row_and_the_details():
    head = results(case(check(0.0324, atol=0.5, diagnosis=diagnosis())))
    body = page(render_markdown(judge([head], tolerances(), base=[results(case(failing()))])))
    assert "100× looser; the cause is TF32 rounding; 0.05 would do." in text_of(body.find("table//details"))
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
    assert rows(body)[1][0].startswith("the same check")


def test_a_candidate_does_not_share_a_row_with_a_suggestion():
    withheld = case(failing(diagnosis=diagnosis(withheld=True)))
    body = page(comment(results(case(failing())), results(withheld, target="h100", machine=machine(chip="h100"))))
    assert [row[1].startswith("candidate") for row in lines(body)] == [False, True]


def test_an_error_is_named_in_its_row():
    body = page(comment(results(case(failure=Failure(kind="exception", message="OSError: no weights\nmore")))))
    assert (body[0][0].text, lines(body)[0][0]) == ("Accuracy: 1 error", "error: OSError: no weights")


def test_an_error_that_many_tests_share_is_said_once():
    tests = [
        case(id=f"t.py::{name}", failure=Failure(kind="exception", message="OSError: no weights")) for name in "ab"
    ]
    headline, error, fold, *_ = page(comment(results(*tests)))
    assert (headline[0].text, text_of(error)) == ("Accuracy: 1 error (2 tests)", "Error: OSError: no weights · 2 tests")
    assert len(rows(fold)) == 2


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


@settings(derandomize=True, database=None, max_examples=200, deadline=None)
@given(TEXT)
@example("a\\|b")
@example("`a``b`")
@example("`a\\`<b>")
def test_users_text_stays_text(text):
    advised = diagnosis(explanation=text, advice=f"Try {text}", precision=text, fallbacks=[text])
    suspects = [Suspect(text, line, text, text, f"{text} {text}:{line} {text}", text) for line in (1, 2)]
    bug = case(failing(diagnosis=diagnosis("logic", suspects=suspects)), id=f"u.py::{text}")
    failed = case(failing(name=text, file=text, diagnosis=advised), id=f"t.py::{text}", metrics=[Metric(text, 1, 1)])
    broken = case(id=text, failure=Failure(kind="exception", message=text), nondeterministic_ops=[text])
    racy = case(check(), id="racy", unrepeatable=text)
    run = results(bug, failed, broken, racy, target=text, commit=text, problem=text)
    file = tolerances(entry(test="racy", waive="nondeterministic", reason=text))
    body = page(render_markdown(judge([run], file), link=lambda *place: "https://x.invalid"))
    assert {element.tag for element in body.iter()} <= {*TAGS, "a"}
    assert {link.get("href") for link in body.iter("a")} == {"https://x.invalid"}
    tags = ["p", "p", "pre", "p", "details", "p", "table"]
    assert [element.tag for element in body] == [*tags, *["details"] * (len(body) - 8), "p"]
    assert text_of(body[2]) == f"{escape.printable(text)}\n"
    assert len(list(body.iter("strong"))) == 4
    assert all(re.fullmatch("[0-9a-f]{10}", row[0][-1].text) for row in body.findall(".//tbody/tr"))
    assert escape.shorten(escape.printable(text), 80) in [code.text for code in body.findall("table/tbody/tr/td/code")]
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
