"""`edit_code` on built results. tests/judge/test_following_the_code.py has it with real torch."""

import ast
import random

import pytest
from msgspec.structs import replace

from support import builders as b
from tolbot.judge.code_edits import edit_code
from tolbot.judge.judging import judge
from tolbot.model.entries import Tolerance
from tolbot.model.spans import Edit, SourceSpan

pytestmark = pytest.mark.quick
FILE = "tests/test_conv.py"
ONE = "def test_a():\n    assert_close(x, y, atol=0.005, rtol=0)  # 0.005 is measured\n"
TWO = "TOL = 0.005\n" + "".join(f"\ndef test_{name}():\n    assert_close(x, y, atol=TOL)\n" for name in "ab")


def span(source, text="0.005", file=FILE):
    lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    line, column = next((n, line.encode().find(text.encode())) for n, line in enumerate(lines, 1) if text in line)
    return SourceSpan(file, (line, column), (line, column + len(text)), text)


def case(name, *checks, **fields):
    return b.case(*checks, id=f"{FILE}::{name}", **{"line": None} | fields)


def edit(source, *tests, others=(), **run):
    runs = [b.results(*tests, **run)]
    files = {FILE: source if isinstance(source, bytes) else source.encode(), **dict(others)}
    return edit_code([f for f in judge(runs, b.tolerances()).findings if f.suggestion or f.edit], runs, files.get)


def rounding(source, text="0.005", **fields):
    return b.failing(**{"numbers": {"atol": span(source, text)}} | fields)


def obstacles(edits):
    assert (edits.files, edits.made) == ({}, [])
    return [item.obstacle for item in edits.left]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_only_the_number_changes(encoding, end):
    start = "# coding: latin-1\n" if encoding == "latin-1" else "# é\n"
    source = f"{start}\f\n{ONE.replace('x, y', 'é,  y').rstrip()}".replace("\n", end)
    edits = edit(source.encode(encoding), case("test_a", rounding(source), line=3))
    assert edits.files == {FILE: source.replace("atol=0.005", "atol=0.05").encode(encoding)}
    assert ([made.edit for made in edits.made], edits.left) == ([Edit(FILE, 4, "0.005", "0.05")], [])


def test_two_numbers_of_one_line_keep_their_notation():
    source = "def test_a():\n    assert_close(x, y, atol=5E-3, rtol=0)\n"
    numbers = {"atol": span(source, "5E-3"), "rtol": span(source, "0")}
    edits = edit(source, case("test_a", b.failing(proposed=Tolerance(0.05, 0.002), numbers=numbers)))
    assert edits.files[FILE] == b"def test_a():\n    assert_close(x, y, atol=5e-2, rtol=0.002)\n"


def test_a_bound_gets_the_findings_edit():
    source = "LIMIT = 0.005\ndef test_a():\n    assert err < LIMIT * scale, f'over {LIMIT}'\n"
    limit = SourceSpan(FILE, (3, 17), (3, 22), "LIMIT")
    check = rounding(source, governed=False, bound="the factor", limit=limit)
    assert edit(source, case("test_a", check)).files[FILE] == source.replace("0.005", "0.05").encode()


def test_a_constant_gets_the_most_that_its_checks_need():
    edits = edit(TWO, case("test_a", rounding(TWO)), case("test_b", rounding(TWO, proposed=0.08)))
    assert edits.files[FILE] == TWO.replace("0.005", "0.08").encode()
    assert [len(made.findings) for made in edits.made] == [2]


UNDER = {"numbers": {"atol": span(TWO)}}
NEIGHBOURS = {
    "a bug": (case("test_b", b.failing("logic", **UNDER)), ["shared"]),
    "a doubt": (case("test_b", b.failing("unverified", **UNDER)), ["shared"]),
    "a pass": (case("test_b", b.check(0.004, line=7, **UNDER)), ["shared"]),
    "an entry": (case("test_b", b.check(0.03, atol=0.1, replaced=b.CODE, **UNDER)), ["shared"]),
    "far more": (case("test_b", b.failing(error=0.5, proposed=0.9, **UNDER)), ["shared", "shared"]),
    "skipped": (case("test_b", outcome="skipped"), ["not-run"]),
    "never ran": (case("test_b", outcome="missing"), ["not-run"]),
    "raised": (case("test_b", failure=b.Failure(kind="exception", message="KeyError")), ["not-run"]),
    "deselected": (case("test_c", b.check()), ["not-run"]),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_number_that_governs_more_is_left_alone(name):
    neighbour, expected = NEIGHBOURS[name]
    edits = edit(TWO, case("test_a", rounding(TWO)), neighbour)
    assert obstacles(edits) == expected
    assert all(f"0.005 at {FILE}:1" in item.message and "test_" in item.message for item in edits.left)


@pytest.mark.parametrize(("fields", "edited"), [({}, True), ({"error": 1e-6}, False), ({"dtype": "float64"}, False)])
def test_a_parameter_that_passes_must_be_as_rough(fields, edited):
    passing = b.check(**{"error": 0.004} | fields, numbers={"atol": span(ONE)})
    edits = edit(ONE, case("test_a[1]", rounding(ONE, error=0.006, proposed=0.02)), case("test_a[2]", passing))
    assert bool(edits.files) is edited


@pytest.mark.parametrize("run", [{"args": ["-k", "half"]}, {"shard": (1, 2)}, {"complete": False}])
def test_a_partial_run_may_lack_parameters(run):
    assert obstacles(edit(ONE, case("test_a[half]", rounding(ONE)), **run)) == ["not-run"]
    assert edit(ONE, case("test_a", rounding(ONE)), **run).files


USES = {
    "def test_b():\n    assert_close(x, y, atol=10 * TOL)\n": ["shared"],
    "def test_b():\n    norm(x, eps=TOL)\n": ["shared"],
    "def test_b():\n    eps = {1: TOL}\n    x + eps.get(1)\n": ["shared"],
    "def helper(atol=TOL):\n    close(x, y, atol=atol)\ndef test_c():\n    helper()\n": ["not-run"],
    "class TestC:\n    def test_b(self):\n        assert_close(x, y, atol=TOL)\n": ["not-run"],
    "def test_c():\n    assert_close(x, y, atol=0.005)\n": [],
}


@pytest.mark.parametrize("rest", USES)
def test_the_source_shows_uses_that_no_check_does(rest):
    source = TWO.partition("def test_b")[0] + rest
    edits = edit(source, case("test_a", rounding(source)), case("test_b", b.check()))
    assert ([item.obstacle for item in edits.left], bool(edits.files)) == (USES[rest], not USES[rest])


@pytest.mark.parametrize(("start", "edited"), [("from test_conv import TOL", False), ("TOL = 1", True)])
def test_a_skipped_test_of_another_file_may_import_the_number(start, edited):
    source = TWO.partition("def test_b")[0]
    other = {"test_gpu.py": f"{start}\ndef test_g():\n    assert_close(x, y, atol=TOL)\n".encode()}
    skipped = b.case(id="test_gpu.py::test_g", outcome="skipped")
    assert bool(edit(source, case("test_a", rounding(source)), skipped, others=other).files) is edited


def test_a_number_for_both_components_is_left_alone():
    source = "TOL = 0.005\ndef test_a():\n    assert_close(x, y, atol=TOL, rtol=TOL)\n"
    both = Tolerance(0.005, 0.005)
    check = b.failing(
        proposed=Tolerance(0.05, 0.005), tolerance=both, numbers=dict.fromkeys(both.fields(), span(source))
    )
    assert obstacles(edit(source, case("test_a", check))) == ["shared"]


def test_a_finding_gets_all_its_numbers_or_none():
    source = "R = 0\ndef test_a():\n    assert_close(x, y, atol=0.005, rtol=R)\n"
    numbers = {"atol": span(source), "rtol": span(source, "0")}
    wide = case("test_a", b.failing(proposed=Tolerance(0.05, 0.002), numbers=numbers))
    assert obstacles(edit(source, wide, case("test_b", b.check(line=9, numbers={"rtol": numbers["rtol"]})))) == [
        "shared"
    ]


def test_a_call_without_a_number_names_the_way_out():
    (left,) = edit(ONE, case("test_a", b.failing())).left
    assert left.obstacle == "no-number"
    assert "atol 0.05, rtol 0 by hand" in left.message and "`tolbot apply`" in left.message


@pytest.mark.parametrize(
    "now", [f"\n{TWO}", TWO.replace("0.005", "0.004"), TWO.replace("0.005", "0.0051"), f"EPS = 0.005\n{TWO}", ""]
)
def test_nothing_changes_once_the_source_has_moved_on(now):
    other = b.case(b.failing(numbers={"atol": span(ONE, file="t.py")}), id="t.py::test_a", line=1)
    tests = case("test_a", rounding(TWO), line=3), case("test_b", rounding(TWO), line=6), other
    assert len(edit(TWO, *tests, others={"t.py": ONE.encode()}).files) == 2
    assert obstacles(edit(now, *tests, others={"t.py": ONE.encode()})) == ["moved-on"] * 3


@pytest.mark.parametrize(
    "file", ["../t.py", "/t.py", "a/../../t.py", ".git/t.py", "C:/t.py", "a\\..\\t.py", "t.yml", "a//t.py", "t\0.py"]
)
def test_no_other_kind_of_path_is_even_read(file):
    runs = [b.results(case("test_a", b.failing(numbers={"atol": span(ONE, file=file)})))]
    edits = edit_code(judge(runs, b.tolerances()).findings, runs, pytest.fail)
    assert obstacles(edits) == ["unreadable"]


@pytest.mark.parametrize(
    "data", [b"def (", b"\xff\xfe", b"\0", b"# coding: hex\n", b"(" * 9999, b"#" * (3 << 20)], ids=len
)
def test_a_file_that_is_no_python_is_named(data):
    (left,) = edit(data, case("test_a", rounding(ONE))).left
    assert (left.obstacle, left.message.startswith(FILE)) == ("unreadable", True)


@pytest.mark.parametrize("new", ["print(1)", "1 or x", "1\n", "inf", "1e999", "-1", "1j", "007", "\u0661", ""])
def test_an_edit_must_be_a_plain_number(new):
    runs = [b.results(case("test_a", rounding(ONE, governed=False, bound="it", limit=span(ONE))))]
    (finding,) = judge(runs, b.tolerances()).findings
    forged = replace(finding, edit=replace(finding.edit, new=new))
    assert obstacles(edit_code([forged], runs, {FILE: ONE.encode()}.get)) == ["not-vouched"]


def test_a_span_of_anything_but_a_literal_changes_nothing():
    line = "    f(x1, 'a 0.005', True, 2j, atol=0.005, n=[3])  # 7"
    source, dice = f"def test_a():\n{line}\n", random.Random(0)
    literals = {(n.col_offset, n.end_col_offset) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Constant)}
    numbers = {(start, end) for start, end in literals if line[start:end] in ("0.005", "3")}
    short = [(start, start + dice.randint(0, 6)) for start in range(len(line)) for _ in range(3)]
    for start, end in {*literals, *short, (13, 18)}:
        number = SourceSpan(FILE, (2, start), (2, end), line[start:end])
        files = edit(source, case("test_a", b.failing(numbers={"atol": number}))).files
        expected = {FILE: f"def test_a():\n{line[:start]}0.05{line[end:]}\n".encode()}
        assert files == (expected if (start, end) in numbers else {})
