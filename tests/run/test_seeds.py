"""`tolbot run --seeds`, on one suite that holds every kind of test."""

import hashlib
import itertools
import json
import random
import re
import shlex
from collections import Counter
from types import SimpleNamespace

import jsonschema
import pytest
import torch

from support.builders import entry, tolerances
from support.project import REPOSITORY, Project
from tolbot.judge.pipeline import judge
from tolbot.model.causes import Cause
from tolbot.model.reasons import Reason
from tolbot.model.results_file import load_results
from tolbot.model.tolerances import Tolerances

N = 40
CONFTEST = """
    import pytest

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(item):
        with open("runs.txt", "a") as file:
            print(item.name, file=file)
"""
ROUNDING = """
    import torch
    from torch.testing import assert_close

    def test_rounding():
        x, w = torch.randn(2, 32).half()
        assert_close((x * w).double(), x.double() * w.double(), atol=1e-3, rtol=0)

    def test_rounding_that_fails_on_its_own_input():
        x, w = torch.randn(8, 256), torch.randn(256, 8)
        assert_close(x @ w, (x.double() @ w.double()).float(), atol=2e-6, rtol=0)
"""
SUITE = """
    import functools, itertools, os, random, unittest
    import numpy as np
    import pytest
    import torch
    from torch.testing import assert_close

    def softplus(x):
        return torch.log1p(torch.exp(x.clamp(max=17)))

    def check_softplus(x):
        assert_close(softplus(x), torch.nn.functional.softplus(x), atol=1e-4, rtol=1e-5)

    def test_bug():
        check_softplus(torch.randn(200) * 5.4)

    def test_bug_in_a_test_that_seeds_itself():
        check_softplus(torch.randn(200, generator=torch.Generator().manual_seed(0)) * 5.4)

    def test_bug_in_forked_random_state():
        with torch.random.fork_rng():
            check_softplus(torch.randn(200) * 5.4)

    def test_small_bug_behind_larger_rounding():
        is_rare = random.random() < 0.1
        x, w = torch.randn(8, 256) * (1e-3 if is_rare else 100), torch.randn(256, 8)
        y = x @ w
        assert_close(y * 1.002 if is_rare else y, (x.double() @ w.double()).float(), atol=2e-5, rtol=0)

    def test_bug_behind_stored_values():
        torch.manual_seed(0)
        x = torch.randn(3)
        assert_close(x, torch.tensor([1.5410, -0.2934, -2.1788]), atol=1e-4, rtol=0)
        assert x.argsort().tolist() == [2, 1, 0]
        check_softplus(torch.randn(200) * 5.4)

    def test_bug_behind_a_constant_that_needs_no_seed():
        x = torch.randn(200) * 5.4
        total = (x.clamp(max=17).exp() / x.exp().sum()).sum(0, keepdim=True)
        assert_close(total, torch.tensor([float(word) for word in ["1"]]))

    def test_bug_that_gives_zeros_on_most_inputs():
        torch.manual_seed(0)
        x = torch.randn(5)
        assert_close(x * 2 if x[0] > 0.5 else torch.zeros(5), x + x)

    CALLS = itertools.count()

    def test_race():
        x = torch.randn(4)
        assert_close(x + (next(CALLS) == 30), x)

    def test_flaky_but_for_its_entry():
        x = torch.randn(100)
        assert_close(x.clamp(max=3), x)

    def tokens(rows, bias):
        x, w = torch.randn(rows, 64).bfloat16(), torch.randn(64, 50).bfloat16()
        return (x @ w + bias).argmax(-1).tolist(), (x.float() @ w.float()).argmax(-1).tolist()

    def test_tie():
        ours, theirs = tokens(8, 0)
        assert ours == theirs

    def test_bug_behind_more_ties():
        ours, theirs = tokens(1, torch.arange(50).bfloat16()) if random.randrange(10) == 0 else tokens(30, 0)
        assert ours == theirs

    def test_nan():
        x = torch.randn(4) + 2
        assert_close(x.sqrt() ** 2, x)

    def test_raises():
        if np.random.randint(10) == 0:
            raise ValueError("an empty batch")

    def test_crashes_and_asserts_a_seeded_value():
        random.seed(0)
        if (drawn := random.random()) < 0.02:
            os._exit(3)
        assert f"{drawn:.2f}" == "0.84"

    @pytest.fixture(scope="module")
    def drawn():
        return torch.randn(200) * 5.4

    def test_bug_in_a_shared_input(drawn):
        check_softplus(drawn)

    class Case(unittest.TestCase):
        def setUp(self):
            torch.manual_seed(0)

        def test_bug_in_a_class(self):
            check_softplus(torch.randn(200) * 5.4)

        def test_seeded_and_fixed(self):
            assert_close(torch.ones(2) * 2, torch.ones(2) + 1)

    def test_right():
        x = torch.randn(8)
        assert_close(x + x, 2 * x)

    def test_fixed():
        assert_close(torch.arange(3.0) * 2, torch.arange(3.0) + torch.arange(3.0))

    def test_stored():
        torch.manual_seed(0)
        assert_close(torch.randn(3), torch.tensor([1.5410, -0.2934, -2.1788]), atol=1e-4, rtol=0)

    def evaluate():
        return 0.9 + random.random() / 10

    def test_score():
        accuracy = evaluate()
        assert accuracy >= 0.9001

    def test_stored_in_a_form_that_the_source_hides():
        torch.manual_seed(0)
        expected = torch.tensor([float(word) for word in "1.5410 -0.2934 -2.1788".split()])
        assert_close(torch.randn(3), expected, atol=1e-4, rtol=0)

    def test_stored_values_that_most_inputs_fit():
        torch.manual_seed(0)
        expected = torch.tensor([float(word) for word in ["0.0291"]])
        assert_close(torch.randn(100).mean(0, keepdim=True), expected, atol=0.15, rtol=0)

    def test_plain_assertion_on_a_seeded_value():
        torch.manual_seed(0)
        assert f"{torch.randn(1).item():.2f}" == "1.54"

    @pytest.fixture(scope="module")
    def counter():
        return torch.zeros(1)

    def test_fixture_with_state(counter):
        counter += 1
        x = torch.randn(4)
        assert_close(x * counter, x)

    REGISTRY = set()

    def test_module_with_state():
        assert "op" not in REGISTRY
        REGISTRY.add("op")
        torch.randn(1)

    def retried(test):
        @functools.wraps(test)
        def run():
            for _ in range(9):
                try:
                    return test()
                except AssertionError:
                    pass
            return test()
        return run

    @retried
    def test_retried():
        check_softplus(torch.randn(200) * 5.4)

    @pytest.mark.xfail
    def test_expected_to_fail():
        assert_close(torch.randn(2), torch.randn(2))

    def test_skips_some_inputs():
        x = torch.randn(200) * 5.4
        if x.max() > 17:
            pytest.skip("out of range")
        check_softplus(x)

    def test_writes_a_file():
        with open("drawn.txt", "w") as file:
            file.write(str(random.random()))
"""


def run(project, *args):
    """Returns the JSON report of a run, and how often each test ran."""
    done, _ = project.run("--format", "json", *args)
    log = project.root / "runs.txt"
    runs = Counter(log.read_text().split())
    log.unlink()
    report = json.loads(done.stdout)
    return {f["test"].rpartition("::")[2]: f for f in report["findings"]}, report, runs


def seed_of(test, input_index):
    return int.from_bytes(hashlib.sha256(f"0 {input_index} {test}".encode()).digest()[:4])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {"conftest.py": CONFTEST, "test_it.py": SUITE, "test_rounding.py": ROUNDING}
    project = Project(tmp_path_factory.mktemp("seeds"), files)
    project.entries({"test": "test_it.py::test_flaky_but_for_its_entry", "atol": 3.0, "rtol": 1e-5})
    return project


@pytest.fixture(scope="module")
def suite(project):
    findings, report, runs = run(project, "--seeds", N)
    results = project.root.joinpath("results.json").rename(project.root / "seeds.json")
    return SimpleNamespace(findings=findings, report=report, runs=runs, results=results)


def test_each_flaky_test_has_its_cause_and_no_other_test_is_reported(suite):
    assert {test: finding["cause"] for test, finding in suite.findings.items()} == {
        "test_rounding": "rounding",
        "test_rounding_that_fails_on_its_own_input": "rounding",
        "test_bug": "logic",
        "test_bug_in_a_test_that_seeds_itself": "logic",
        "test_bug_in_forked_random_state": "logic",
        "test_bug_in_a_shared_input": "logic",
        "test_bug_in_a_class": "logic",
        "test_bug_behind_stored_values": "logic",
        "test_small_bug_behind_larger_rounding": "logic",
        "test_bug_behind_a_constant_that_needs_no_seed": "logic",
        "test_bug_that_gives_zeros_on_most_inputs": "logic",
        "test_race": "nondeterministic",
        "test_tie": "tie",
        "test_bug_behind_more_ties": "logic",
        "test_nan": "nonfinite",
        "test_raises": "error",
        "test_crashes_and_asserts_a_seeded_value": "error",
    }
    assert len(suite.report["findings"]) == len(suite.findings)
    assert {test for test, finding in suite.findings.items() if finding["suggestion"]} == {
        "test_rounding",
        "test_rounding_that_fails_on_its_own_input",
    }


def test_the_rate_is_in_the_field_and_the_message(suite):
    for finding in suite.findings.values():
        failed, tried = finding["failure_rate"].values()
        assert (0 < failed <= tried == N, f"fails on {failed} of {N} inputs" in finding["message"]) == (True, True)


def test_the_rate_and_the_worst_input_are_those_of_the_test_run_by_hand(suite):
    errors = []
    for index in range(N):
        generator = torch.Generator().manual_seed(seed_of("test_it.py::test_bug", index))
        errors.append(float((torch.randn(200, generator=generator) * 5.4).max()) - 17)
    finding = suite.findings["test_bug"]
    assert finding["failure_rate"]["failed"] == sum(error > 1e-3 for error in errors)
    assert finding["max_abs"] == pytest.approx(max(errors), rel=1e-4)


def test_a_test_runs_once_unless_other_inputs_can_show_something(suite):
    once = {"test_fixed", "test_seeded_and_fixed", "test_stored", "test_score", "test_expected_to_fail"}
    assert {test for test, runs in suite.runs.items() if runs == 1} == once
    sized = {test for test in suite.runs if re.search("rounding|tie", test)}
    assert all(N <= runs <= 1.3 * N for test, runs in suite.runs.items() if test not in once | sized)


def test_notes_name_what_kept_its_input(suite):
    counts, pinned, stateful = suite.report["notes"]
    assert counts.endswith("2 of the rest draw no random numbers. 2 check only stored values or scores.")
    assert re.findall(r"::(\w+)", pinned) == [
        "test_crashes_and_asserts_a_seeded_value",
        "test_plain_assertion_on_a_seeded_value",
        "test_stored_in_a_form_that_the_source_hides",
        "test_stored_values_that_most_inputs_fit",
    ]
    assert re.findall(r"::(\w+)", stateful) == ["test_module_with_state"]


def test_a_file_is_left_as_the_own_input_writes_it(project, suite):
    seed = seed_of("test_it.py::test_writes_a_file", 0)
    assert (project.root / "drawn.txt").read_text() == str(random.Random(seed).random())


def test_an_earlier_release_reads_each_as_a_failure(suite):
    stored = json.loads(suite.results.read_text())
    jsonschema.validate(
        stored, json.loads((REPOSITORY / "tests/compatibility/daa9d40/results.schema.json").read_text())
    )
    failed = {test["id"].rpartition("::")[2]: test for test in stored["tests"] if test["outcome"] == "failed"}
    assert failed.keys() == suite.findings.keys()
    for test in failed.values():
        assert test["failure"]["kind"] != "check" or not all(check["passed"] for check in test["checks"])


def test_check_gives_the_same_findings_and_other_inputs_make_no_drift(project, suite):
    assert project.report("seeds.json")["findings"] == suite.report["findings"]
    results = load_results(suite.results)
    for head, base in ((results.on_own_inputs, results), (results, results.on_own_inputs)):
        findings = judge([head], Tolerances(), base=[base]).findings
        assert not [finding for finding in findings if finding.cause is Cause.DRIFT]
        assert any(finding.blocking for finding in findings) == (head is results)


def test_a_tolerance_that_passes_the_worst_input_alone_is_no_pass(suite):
    finding = suite.findings["test_small_bug_behind_larger_rounding"]
    entries = tolerances(entry(2 * finding["max_abs"], test=finding["test"]))
    report = judge([load_results(suite.results)], entries)
    assert [f.reasons for f in report.findings if f.test == finding["test"]] == [[Reason.NEEDS_RERUN]]


def test_reproduce_repeats_that_input(project, suite):
    finding = suite.findings["test_bug_behind_stored_values"]
    findings, _, runs = run(project, *shlex.split(finding["reproduce"])[4:])
    (again,) = findings.values()
    assert [again[name] for name in ("id", "stats", "reproduce")] == [finding[n] for n in ("id", "stats", "reproduce")]
    assert runs.total() < 10


def test_a_suggestion_holds_for_all_inputs(suite, tmp_path):
    copy = Project(tmp_path, {"test_rounding.py": ROUNDING})
    copy.tolbot("apply", suite.results)
    assert not [f for f in copy.report(suite.results)["findings"] if f["test"].startswith("test_rounding.py")]
    entries = json.loads((tmp_path / "tolerances.json").read_text())["entries"]
    assert len(entries) == 2
    for applied, index in itertools.product(entries, range(N)):
        generator = torch.Generator().manual_seed(seed_of(applied["test"], index))
        x, w = torch.randn(8, 256, generator=generator), torch.randn(256, 8, generator=generator)
        assert torch.allclose(x @ w, (x.double() @ w.double()).float(), atol=applied["atol"], rtol=applied["rtol"])


@pytest.mark.parametrize("words", ["--seeds 0", "--seeds -3", "--seeds many", "--seeds 10001", "--seeds 5 --input 2"])
def test_a_bad_number_is_refused(tmp_path, words):
    done = Project(tmp_path).tolbot("run", *words.split())
    assert (done.returncode, "--seeds" in done.stderr) == (2, True)
