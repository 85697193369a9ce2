"""Subtests, hypothesis, shared fixtures and inherited tests, through one real run."""

import json

import msgspec
import pytest

from support.project import Project
from support.samples import findings_by_name
from tolbot.model.findings import Finding
from tolbot.report import phrases

pytestmark = pytest.mark.skipif(pytest.version_tuple < (9,), reason="the suite uses the `subtests` fixture")
SUITE = """
import asyncio, os, unittest
import pytest, torch
from hypothesis import given, seed, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from common import Common

settings.register_profile('slow', deadline=None)
settings.load_profile('slow')

def exp(x, scale=1):
    x = x.half()
    torch.testing.assert_close(x.exp().float() * scale, x.float().exp(), atol=1e-6, rtol=0)

def log(name): open(name, "a").write("x")

class TestUnit(unittest.TestCase):
    def test_rounding_subtest(self):
        for n in (32, 64):
            with self.subTest(n=n): exp(torch.rand(n))
    def test_logic_subtest(self):
        for scale in (1, 1.1):
            with self.subTest(scale=scale): exp(torch.rand(64), scale)
    @settings(max_examples=2)
    @given(st.integers(32, 64))
    def test_rounding_given_method(self, n): exp(torch.rand(n))

def test_rounding_fixture_subtest(subtests):
    for n in (32, 64):
        with subtests.test(n=n): exp(torch.rand(n))

def test_error_in_the_run_alone(subtests):
    with subtests.test(): exp(torch.rand(64))
    with subtests.test():
        if not os.path.exists("ran"):
            log("ran")
            raise KeyError("once")

@torch.no_grad()
@settings(max_examples=3)
@given(st.integers(32, 4000), st.integers(1, 999))
def test_rounding_given(n, step): exp(torch.arange(n).mul(step).sin())

@seed(1)
@settings(max_examples=3)
@given(st.integers(32, 4000))
def test_rounding_given_own_seed(n): exp(torch.arange(n).sin())

@settings(max_examples=8, derandomize=True)
@given(st.sampled_from([1, 1.1]))
def test_logic_given(scale): exp(torch.rand(64), scale)

class Machine(RuleBasedStateMachine):
    @rule(n=st.integers(32, 4000))
    def step(self, n): exp(torch.rand(n))

TestRoundingMachine = Machine.TestCase
TestRoundingMachine.settings = settings(max_examples=2, stateful_step_count=2)
def test_rounding_machine(): run_state_machine_as_test(Machine)

class TestChild(Common, unittest.TestCase):
    def test_hint_unittest(self): self.assertNotAlmostEqual(1.0, 1.0)
    def test_hint_asyncio(self):
        async def compare(): torch.testing.assert_close(torch.ones(2), torch.zeros(2))
        asyncio.run(compare())

def test_blind_bound(): assert abs(torch.full((100,), 1e-5).sum().item() - 0.001) < 1e-2

@pytest.fixture(scope="session")
def loaded(tmp_path_factory):
    log("loaded")
    torch.save(torch.linspace(0, 1, 64), path := tmp_path_factory.mktemp("model") / "weights.pt")
    yield torch.load(path), path
    log("unloaded")

@pytest.mark.parametrize("n", range(3))
def test_rounding_loaded(loaded, n):
    assert loaded[1].exists()
    exp(loaded[0] * torch.rand(64))
"""
COMMON = """
class Common:
    def test_inherited(self): raise ImportError("\\nIt needs a library.")
"""
DRAWN = """
import pytest, torch
from test_a import exp, log

@pytest.fixture(scope="module")
def drawn():
    log("drawn")
    return torch.rand(64, generator=torch.Generator().manual_seed(0))

@pytest.mark.parametrize("n", range(4))
def test_rounding_drawn(drawn, n): exp(drawn)
"""
STATEFUL = """
import pytest, torch
from test_a import exp

@pytest.fixture(scope="module")
def changed(): return torch.rand(64)
def test_rounding_changes_its_fixture(changed): exp(changed.mul_(0.9))

@pytest.fixture(scope="module")
def computed():
    x = torch.rand(64).half()
    return x.exp().float(), x.float().exp()
@pytest.mark.parametrize("n", range(2))
def test_rounding_computed(computed, n): torch.testing.assert_close(*computed, atol=1e-6, rtol=0)

class TestLeak:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls):
        held = []
        yield held
        assert not held, "leaked"
    def test_error_past_the_check(self, pool): exp(torch.rand(64)); pool.append(1)
"""
ROUNDING = [
    *("subtest", "fixture_subtest", "given", "given_method", "given_own_seed", "machine"),
    *("loaded[2]", "drawn[3]", "changes_its_fixture", "computed[0]", "computed[1]"),
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {"test_a.py": SUITE, "test_b.py": DRAWN, "test_c.py": STATEFUL, "common.py": COMMON}
    project = Project(tmp_path_factory.mktemp("ways"), files)
    project.run()
    project.found = findings_by_name(project.report())
    project.builds = {name: len((project.root / name).read_text()) for name in ("loaded", "unloaded", "drawn")}
    return project


@pytest.mark.parametrize("name", ROUNDING)
def test_rounding_is_sized_on_fresh_inputs(project, name):
    (finding,) = project.found[f"test_rounding_{name}"]
    assert (finding["cause"], bool(finding["suggestion"])) == ("rounding", True), finding["message"]
    assert finding["diagnosis"]["inputs"] >= 16


@pytest.mark.parametrize("name", ["test_logic_subtest", "test_logic_given"])
def test_a_bug_in_one_case_gets_no_suggestion(project, name):
    assert [(finding["cause"], finding["suggestion"]) for finding in project.found[name]] == [("logic", None)]


@pytest.mark.parametrize(("name", "words"), [("in_the_run_alone", "once"), ("past_the_check", "leaked")])
def test_an_error_is_not_lost_behind_rounding(project, name, words):
    error, rounding = project.found[f"test_error_{name}"]
    assert (error["cause"], words in error["message"], rounding["cause"]) == ("error", True, "rounding")


def test_a_state_machines_test_case_is_seeded(project):
    assert [(finding["cause"], bool(finding["suggestion"])) for finding in project.found["runTest"]] == [
        ("rounding", True)
    ]


def test_an_inherited_tests_error_has_its_own_place_and_words(project):
    (finding,) = project.found["test_inherited"]
    assert (finding["file"], finding["line"]) == ("common.py", 3)
    assert phrases.cause(msgspec.convert(finding, Finding)).startswith("error: ImportError: It needs a library.")


def test_the_standard_library_is_never_called_a_helper(project):
    messages = [finding["message"] for name, found in project.found.items() if "_hint_" in name for finding in found]
    assert len(messages) == 2
    assert not any("tool.tolbot" in message for message in messages), messages


def test_the_audit_finds_a_bound_that_zeros_would_pass(project):
    report = json.loads(project.tolbot("audit", "results.json", "--format", "json").stdout)
    assert [finding["cause"] for finding in findings_by_name(report)["test_blind_bound"]] == ["blind"]


def test_shared_fixtures_are_built_once_for_each_process_or_input(project):
    assert project.builds["loaded"] == project.builds["unloaded"] <= 5
    assert 24 < project.builds["drawn"] < 36


def test_entries_govern_them_under_plain_pytest(project):
    project.tolbot("apply", "results.json")
    done = project.pytest("--tolbot-seed=3", "-k", "rounding")
    assert done.returncode == 0, done.stdout
