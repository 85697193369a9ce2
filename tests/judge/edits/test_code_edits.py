"""`edit_code` on built results. tests/cli/test_apply_with_torch.py has it with real torch."""

import ast
import random

import pytest
from msgspec.structs import replace

from support import builders as b
from tolbot.judge.edits.code_edits import edit_code
from tolbot.judge.pipeline import judge
from tolbot.model.collection import SuiteCollection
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


def edit(source, *tests, others=(), entries=(), support=(), **run):
    runs = [b.results(*tests, **run)]
    if support:
        runs[0].collection = SuiteCollection(collected=1, selected=1, ids="", code="", support=support)
    for test in tests if isinstance(source, str) else ():
        above = source.partition(f"def {test.id.partition('::')[2].partition('[')[0]}(")[0]
        for check in test.checks:
            check.line = above.count("\n") + 2 if check.line == b.check().line else check.line
    files = {FILE: source if isinstance(source, bytes) else source.encode(), **dict(others)}
    findings = [f for f in judge(runs, b.tolerances()).findings if f.suggestion or f.edit]
    return edit_code(findings, runs, files.get, files.keys, entries)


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
    edits = edit(source.encode(encoding), case("test_a", rounding(source, line=4), line=3))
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
    "a multiple": (case("test_b", b.check(leans_on=[span(TWO)])), ["shared"]),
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
def test_a_parameter_that_passes_must_have_a_similar_error(fields, edited):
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
    "def helper(atol=TOL):\n    assert_close(x, y, atol=atol)\ndef test_c():\n    helper()\n": ["not-run"],
    "class TestC:\n    def test_b(self):\n        assert_close(x, y, atol=TOL)\n": ["not-run"],
    "def test_c():\n    assert_close(x, y, atol=0.005)\n": [],
    "def test_b(TOL=1):\n    norm(x, eps=TOL)\n": [],
    "def test_b():\n    assert x, 'over %s' % TOL\n    print(f'{TOL}')\n": [],
    "def test_b():\n    print('tol', TOL)\n    self.assertEqual(a, b, f'{TOL}')\n": [],
    "def test_b():\n    self.assertIn(f'eps={TOL}', repr(layer))\n": ["shared"],
    "def test_b():\n    self.assertEqual(a, b, f'{x.clamp_(min=TOL)}')\n": ["shared"],
    "def test_b():\n    print(TOL, file=expected)\n": ["shared"],
    "def test_b():\n    load(f'golden_{TOL}.pt')\n": ["shared"],
    "def test_b():\n    assert matrix_rank(x, atol=TOL) == 2\n": ["shared"],
    "def test_b():\n    assert not allclose(x, y, atol=TOL)\n": ["shared"],
    "def test_b():\n    norm(x, eps=globals()['TOL'])\n": ["shared"],
    "def test_b():\n    norm(x, eps=eval(text))\n": ["shared"],
    "def test_b(request):\n    norm(x, eps=request.module.TOL)\n": ["shared"],
    "@mark.xfail('TOL > 0.01')\ndef test_b(): ...\n": ["shared"],
    "def test_b():\n    'Not under TOL.'\n    model.eval()(**vars(inputs))\n": [],
    "def test_b():\n    global TOL\n    TOL *= 2\n": ["shared"],
    "def test_b():\n    with raises(AssertionError):\n        test_a()\n": ["shared"],
    "close = partial(assert_close, atol=TOL)\n": ["shared"],
    "class TestC:\n    tol = TOL\n": ["shared"],
    "def again(tol=TOL):\n    again([tol])\nagain()\n": ["shared"],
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


CHECK = "assert_close(x, y, atol=tol)"
HELPER = f"def check(x, y, tol):\n    {CHECK}\n"
LISTED = "@mark.parametrize('n, tol', [(1, 0.005)]{})\ndef test_a(n, tol):\n    {}"
# The run recorded one check, on the last line.
LIMITS = {
    "parameter": LISTED.format("", f"x = ones(n)\n    {CHECK}"),
    "named rows": f"ROWS = [param(0.005, id='a')]\n@mark.parametrize('tol', ROWS)\ndef test_a(tol):\n    {CHECK}",
    "loop": f"def test_a():\n    for n, tol in [(1, 0.005)]:\n        x = ones(n)\n        {CHECK}",
    "keywords": "TOLS = {'atol': 0.005}\ndef test_a():\n    assert_close(x, y, **TOLS)",
    "table": "T = {half: (0.005, 1)}\ndef test_a():\n    a, n = T.get(half)\n    assert_close(ones(n), y, atol=a)",
    "argument": f"{HELPER}def other():\n    check(x, y, 1)\ndef test_a():\n    check(x, y, 0.005)",
    "default": HELPER.replace("tol):", "tol=0.005):") + "def f():\n    check(x, y, 1)\ndef test_a():\n    check(x, y)",
    "imported helper": "from helpers import check\ndef test_a():\n    check(x, y, tol=0.005)",
    "helper's module": "import helpers\ndef test_a():\n    helpers.check(x, y, 0.005)",
}
MORE_THAN_LIMITS = {
    "parameter": LISTED.format("", f"x = norm(x, eps=tol)\n    {CHECK}"),
    "indirect": LISTED.format(", indirect=['tol']", CHECK),
    "fixture": "@fixture\ndef model(tol):\n    return Norm(tol)\n" + LISTED.format("", CHECK),
    "argument": f"def check(tol):\n    x = norm(tol)\n    {CHECK}\ndef test_a():\n    check(0.005)",
    "second check": f"{HELPER}    assert not allclose(x, z, atol=tol)\ndef test_a():\n    check(x, y, 0.005)",
    "second call": HELPER.replace("=tol", "=0.005") + "def test_a():\n    check(x, y); fails(lambda: check(x, z))",
    "imported helper": "from helpers import norm\ndef test_a():\n    norm(x, y, 0.005)",
    "unknown helper": "def test_a(tools):\n    tools.check(x, y, 0.005)",
    "wrapped helper": f"@scaled\n{HELPER}def test_a():\n    check(x, y, 0.005)",
    "locals": f"def test_a():\n    tol = 0.005\n    x = norm(**locals())\n    {CHECK}",
    "wrapped test": "@scaled\n" + LISTED.format("", CHECK),
    "hook": "def pytest_runtest_setup(item):\n    seed(item.callspec.params['tol'])\n" + LISTED.format("", CHECK),
    "same line": f"def test_a():\n    tol = 0.005\n    assert not allclose(x, z, atol=tol); {CHECK}",
    "operand": "def test_a():\n    tol = 0.005\n    assert_close(x, tol, atol=tol)",
    "closure": f"def test_a():\n    tol = 0.005\n    def verify():\n        {CHECK}\n    {CHECK}",
    "may be expected to fail": f"def test_a(outcome):\n    tol = 0.005\n    with outcome:\n        {CHECK}",
}


def edit_last_line(source):
    helpers = f"{HELPER}def norm(x, y, tol):\n    x = layer_norm(x, eps=tol)\n    {CHECK}\n"
    check = rounding(source, line=source.count("\n") + 1)
    return edit(source, case("test_a", check), others={"tests/helpers.py": helpers.encode()})


@pytest.mark.parametrize("name", LIMITS)
def test_a_number_that_is_only_a_limit_changes(name):
    assert edit_last_line(LIMITS[name]).files == {FILE: LIMITS[name].replace("0.005", "0.05").encode()}


@pytest.mark.parametrize("name", MORE_THAN_LIMITS)
def test_a_number_with_other_work_stays(name):
    edits = edit_last_line(MORE_THAN_LIMITS[name])
    assert obstacles(edits) == ["shared"]
    assert "is used at tests/" in edits.left[0].message


@pytest.mark.parametrize(("traced", "edited"), [(True, True), (False, False)])
def test_another_test_may_take_another_row_of_the_table(traced, edited):
    source = TWO.replace("0.005", "{half: 0.005, single: 0.001}").replace("=TOL", "=TOL[dtype]")
    other = b.failing("logic", numbers={"atol": span(source, "0.001")} if traced else {})
    assert bool(edit(source, case("test_a", rounding(source)), case("test_b", other)).files) is edited


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("from test_conv import TOL as EPS", ["shared"]),
        ("from test_conv import *\nnorm(eps=TOL)", ["shared"]),
        ("import test_conv\nnorm(eps=getattr(test_conv, 'TOL'))", ["shared"]),
        ("from common import TOL\nnorm(eps=TOL)", ["shared"]),
        ("from test_conv import TOL\ndef (", ["unreadable"]),
        (None, ["unreadable"]),
        ("from test_conv import ones\nTOL = 1\nnorm(eps=TOL)", []),
        ("def (", []),
    ],
)
def test_a_file_that_was_never_collected_may_use_a_constant(text, expected):
    source = TWO.partition("def test_b")[0]
    others = {"gpu/test_it.py": text and text.encode(), "tests/common.py": b"from test_conv import *"}
    edits = edit(source, case("test_a", rounding(source)), others=others)
    assert ([item.obstacle for item in edits.left], bool(edits.files)) == (expected, not expected)


@pytest.mark.parametrize("other", [b.failing("logic", line=4), b.check(0.03, atol=0.1, replaced=b.CODE, line=4)])
@pytest.mark.parametrize(
    ("row", "name", "edited"),
    [
        ("(1, 0.005)", "test_a[1-0.005]", False),
        ("(1, 0.005)", "test_a[1-5m]", False),  # As a hook may spell it.
        ("param(1, 0.005, id='one')", "test_a[one]", True),
    ],
)
def test_an_id_stays_if_a_fault_or_an_entry_depends_on_it(row, name, edited, other):
    source = LISTED.replace("(1, 0.005)", row).format("", f"{CHECK}\n    assert_close(p, q)")
    test = case(name, rounding(source), replace(other, name="assert_close(p, q)"))
    assert bool(edit(source, test).files) is edited


@pytest.mark.parametrize(("outcome", "edited"), [("passed", True), ("skipped", False)])
def test_an_inherited_test_counts_in_each_class(outcome, edited):
    source = "class Base:\n    def test_a(self):\n        assert_close(x, y, atol=0.005)\n"
    heirs = {"test_it.py": b"from test_conv import Base\nclass TestA(Base): ...\nclass TestB(Base): ...\n"}
    first = b.case(rounding(source, line=3), id="test_it.py::TestA::test_a", line=2)
    second = b.case(id="test_it.py::TestB::test_a", outcome=outcome, line=2)
    assert bool(edit(source, first, second, others=heirs).files) is edited
    assert obstacles(edit(source, first, others=heirs, args=["-k", "TestA"])) == ["not-run"]


BASE = "class TestBase:\n    def test_a(self):\n        assert_close(x, y, atol=0.005)\n"


@pytest.mark.parametrize(
    ("source", "text", "edited"),
    [
        (BASE, "from test_conv import TestBase\nclass TestFast(TestBase): ...", False),
        (BASE, "import test_conv\nclass TestFast(test_conv.TestBase): ...", False),
        (BASE, "from middle import Middle\nclass TestFast(Middle): ...", False),
        (BASE, "from test_conv import ones\nclass TestFast: ...", True),
        (ONE, "from test_conv import test_a", False),
        (ONE, "from test_conv import test_a as test_fast", False),
        (ONE, "from test_conv import *", False),
        (ONE, "from starred import *", False),
        (BASE, "from middle import Alias\nclass TestFast(Alias): ...", False),
        (ONE, "from test_conv import ones\ndef test_a(): ...", True),
    ],
)
@pytest.mark.parametrize("skipped", [[], [b.case(id="gpu/test_it.py", outcome="skipped")]], ids=["absent", "skipped"])
def test_a_file_that_did_not_run_may_collect_the_test(source, text, edited, skipped):
    middle = b"from test_conv import TestBase\nclass Middle(TestBase): ...\nAlias = TestBase"
    others = {
        "gpu/test_it.py": text.encode(),
        "tests/middle.py": middle,
        "tests/starred.py": b"from test_conv import *",
    }
    test = case("TestBase::test_a" if source is BASE else "test_a", rounding(source, line=source.count("\n")))
    edits = edit(source, test, *skipped, others=others, args=["tests"])
    assert (bool(edits.files), ["gpu/test_it.py" in item.message for item in edits.left]) == (
        edited,
        [True] * (1 - edited),
    )


@pytest.mark.parametrize(
    "call", ["from kit import assert_close\n{}assert_close", "import kit.compare as c\n{}c.assert_close"]
)
@pytest.mark.parametrize(("work", "edited"), [("pass", True), ("x = x[y > atol]", False)])
def test_a_helper_that_is_named_like_a_comparator_is_read(call, work, edited):
    source = call.format("def test_a():\n    ") + "(x, y, atol=0.005)"
    helper = f"import torch\ndef assert_close(x, y, atol):\n    {work}\n    assert torch.allclose(x, y, atol=atol)"
    others = {"tests/kit/__init__.py": b"from .compare import *", "tests/kit/compare.py": helper.encode()}
    assert bool(edit(source, case("test_a", rounding(source)), others=others).files) is edited


def test_a_subclass_that_only_a_gpu_defines_did_not_run():
    source = f"{BASE}if has_gpu:\n    class TestCuda(TestBase): ...\n"
    base = case("TestBase::test_a", rounding(source, line=3))
    assert obstacles(edit(source, base)) == ["not-run"]
    assert edit(source, base, case("TestCuda::test_a", rounding(source, line=3))).files


@pytest.mark.parametrize(
    ("start", "call", "helper"),
    [
        ("from kit import masked as assert_close", "assert_close", "def masked(x, y, atol):"),
        ("from kit import Checker", "Checker().assert_close", "class Checker:\n def assert_close(self, x, y, atol):"),
    ],
)
def test_a_helper_behind_an_alias_or_an_object_is_no_comparator(start, call, helper):
    source = f"{start}\ndef test_a():\n    {call}(x, y, atol=0.005)"
    others = {"tests/kit.py": f"{helper}\n  assert allclose(x[y > atol], y, atol=atol)".encode()}
    assert obstacles(edit(source, case("test_a", rounding(source)), others=others)) == ["shared"]


def test_a_fixture_may_look_a_parameter_up():
    source = "@fixture\ndef layer(request):\n    return Norm(request.getfixturevalue('tol'))\n" + LISTED.format(
        "", CHECK
    )
    assert obstacles(edit(source, case("test_a", rounding(source)))) == ["shared"]


@pytest.mark.parametrize(
    "conftest", [b"from layers import *", b"pytest_plugins = ['tests.layers']", b"pytest_plugins: list = ['layers']"]
)
def test_a_parameter_reaches_a_fixture_that_conftest_loads(conftest):
    source = LISTED.format("", CHECK)
    others = {"tests/conftest.py": conftest, "tests/layers.py": b"@fixture\ndef norm(tol):\n    return Norm(tol)"}
    assert obstacles(edit(source, case("test_a", rounding(source)), others=others)) == ["shared"]


def test_an_id_stays_if_another_test_or_another_device_has_it():
    mark = "@mark.parametrize('tol', ROWS)\n"
    source = f"ROWS = [0.005]\n{mark}def test_a(tol):\n    {CHECK}\n{mark}def test_b(tol):\n    assert_close(p, q)"
    own = case("test_a[0.005]", rounding(source))
    assert obstacles(edit(source, own)) == ["not-run"]
    assert obstacles(edit(source, own, case("test_b[0.005]", b.check()))) == ["shared"]
    source = source.partition(f"{mark}def test_b")[0]
    assert edit(source, own).files
    assert obstacles(edit(source, own, case("test_a[0.05]", b.check(line=9)))) == ["shared"]
    for scope in (own.id, f"{FILE}::test_*[0.005]", f"{FILE}::test_a[npu-5m]", "*0.005*"):
        assert obstacles(edit(source, own, entries=[b.entry(test=scope, device="npu")])) == ["shared"]
    pattern = b.entry(test=f"{FILE}::test_a[*]", device="npu")
    assert edit(source, own, entries=[pattern]).files
    assert not edit(source, own, entries=[replace(pattern, evidence={"measured_on": ["tol=0.005"]})]).files


@pytest.mark.parametrize(
    ("fields", "edited"),
    [
        ({}, False),
        ({"test": f"{FILE}::test_a[npu]"}, False),
        ({"test": f"{FILE}::test_b"}, True),
        ({"check": "assert_close(p, q)"}, True),
        ({"replaces": {"atol": 0.001, "rtol": 0}}, True),
    ],
)
def test_no_edit_suspends_the_entry_of_another_target(fields, edited):
    entry = b.entry(**{"test": f"{FILE}::test_a", "device": "npu", "replaces": b.CODE.fields()} | fields)
    assert bool(edit(ONE, case("test_a", rounding(ONE)), entries=[entry]).files) is edited


@pytest.mark.parametrize(
    ("source", "library"),
    [
        (LISTED.format("", CHECK), "@fixture\ndef norm(tol):\n    return Norm(tol)"),
        (f"tol = 0.005\ndef test_a():\n    {CHECK}", "@fixture\ndef norm(request):\n    Norm(request.module.tol)"),
        (f"from kit.lib import *\n{ONE}", "def assert_close(x, y, atol, rtol):\n    same(x[y > atol], y, tol=atol)"),
    ],
    ids=["parameter", "constant", "helper"],
)
def test_library_code_that_served_the_run_is_read(source, library):
    test, others = case("test_a", rounding(source)), {"src/kit/lib.py": library.encode()}
    assert edit(source, test, others=others, support=["xdist/plugin.py"]).files
    assert obstacles(edit(source, test, others=others, support=["kit/lib.py"])) == ["shared"]


@pytest.mark.parametrize(("ids", "edited"), [("['5e-03']", True), ("lambda v: f'{v:.0e}'", False)])
def test_a_computed_id_may_hold_the_number_in_any_form(ids, edited):
    source = LISTED.format(f", ids={ids}", f"{CHECK}\n    assert_close(p, q)")
    test = case("test_a[5e-03]", rounding(source), b.failing("logic", line=4, name="assert_close(p, q)"))
    assert bool(edit(source, test).files) is edited


def test_each_file_is_indexed_once(monkeypatch):
    def walked(count):
        tests = [ONE.replace("test_a", f"test_{n}") for n in range(count)]
        numbers = [SourceSpan(FILE, (2 * n + 2, 28), (2 * n + 2, 33), "0.005") for n in range(count)]
        cases = [case(f"test_{n}", b.failing(numbers={"atol": number})) for n, number in enumerate(numbers)]
        nodes, children = [], ast.iter_child_nodes
        with monkeypatch.context() as patch:
            patch.setattr(ast, "iter_child_nodes", lambda node: nodes.append(node) or children(node))
            assert len(edit("".join(tests), *cases).made) == count
        return len(nodes)

    assert walked(80) <= 4 * walked(20)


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
def test_nothing_changes_once_the_source_has_changed(now):
    other = b.case(b.failing(numbers={"atol": span(ONE, file="t.py")}, file="t.py", line=2), id="t.py::test_a", line=1)
    tests = case("test_a", rounding(TWO), line=3), case("test_b", rounding(TWO), line=6), other
    assert len(edit(TWO, *tests, others={"t.py": ONE.encode()}).files) == 2
    assert obstacles(edit(now, *tests, others={"t.py": ONE.encode()})) == ["source-changed"] * 3


@pytest.mark.parametrize(
    "file", ["../t.py", "/t.py", "a/../../t.py", ".git/t.py", "C:/t.py", "a\\..\\t.py", "t.yml", "a//t.py", "t\0.py"]
)
def test_no_other_kind_of_path_is_even_read(file):
    runs = [b.results(case("test_a", b.failing(numbers={"atol": span(ONE, file=file)})))]
    edits = edit_code(judge(runs, b.tolerances()).findings, runs, pytest.fail, list)
    assert obstacles(edits) == ["unreadable"]


@pytest.mark.parametrize(
    "data", [b"def (", b"\xff\xfe", b"\0", b"# coding: hex\n", b"(" * 9999, b"#" * (3 << 20)], ids=len
)
def test_a_file_that_is_not_python_is_named(data):
    (left,) = edit(data, case("test_a", rounding(ONE))).left
    assert (left.obstacle, left.message.startswith(FILE)) == ("unreadable", True)


@pytest.mark.parametrize("new", ["print(1)", "1 or x", "1\n", "inf", "1e999", "-1", "1j", "007", "\u0661", ""])
def test_an_edit_must_be_a_plain_number(new):
    runs = [b.results(case("test_a", rounding(ONE, governed=False, bound="it", limit=span(ONE))))]
    (finding,) = judge(runs, b.tolerances()).findings
    forged = replace(finding, edit=replace(finding.edit, new=new))
    assert obstacles(edit_code([forged], runs, {FILE: ONE.encode()}.get, list)) == ["not-verified"]


def test_a_span_of_anything_but_a_literal_changes_nothing():
    line = "    same(x1, 'a 0.005', True, 2j, atol=0.005, n=[3])  # 7"
    source, rng = f"def test_a():\n{line}\n", random.Random(0)
    literals = {(n.col_offset, n.end_col_offset) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Constant)}
    numbers = {(start, end) for start, end in literals if line[start:end] in ("0.005", "3")}
    short = [(start, start + rng.randint(0, 6)) for start in range(len(line)) for _ in range(3)]
    for start, end in {*literals, *short, (16, 21)}:
        number = SourceSpan(FILE, (2, start), (2, end), line[start:end])
        files = edit(source, case("test_a", b.failing(numbers={"atol": number}))).files
        expected = {FILE: f"def test_a():\n{line[:start]}0.05{line[end:]}\n".encode()}
        assert files == (expected if (start, end) in numbers else {})
