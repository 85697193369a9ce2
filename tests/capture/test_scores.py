"""Which plain numbers are scores, through one real run."""

import math
import re
import shutil

import pytest
from msgspec.structs import replace

from support.project import Project
from tolbot.judge.scores.history import history_after, listed
from tolbot.model.results_file import save_results
from tolbot.model.scores import PastValue

HEADER = """
import json, math, os, pathlib, time, types, unittest
import numpy, pytest, torch

def ask(question=""):
    with open("calls.txt", "a") as file:
        print(os.environ["PYTEST_CURRENT_TEST"].split("::")[-1].split()[0], file=file)
    return sum([0.93])

def in_double():
    return float(torch.full((3,), 0.31, dtype=torch.float64).sum())

@pytest.fixture(scope="module")
def total():
    return torch.full((3,), 0.31).sum().item()
"""
# Each misses a lower limit near 0.934. The second item is the number that an edit changes.
SCORES = {
    "floor": ("accuracy = ask()\nassert accuracy >= 0.934", "0.934"),
    "flipped": ("assert 0.934 < ask()", "0.934"),
    "margin": ("baseline, margin = 0.944, 0.01\nassert ask() >= baseline - margin", "0.01"),
    "factor": ("baseline = 0.944\nlimit = baseline * 0.99\nassert ask() >= limit", "0.99"),
    "range": ("baseline, margin = 0.944, 0.01\nassert baseline - margin <= ask() <= baseline + margin", "0.01"),
    "offset": ("got, margin = ask(), 0.01\nassert got - margin < 0.944 and got + margin > 0.944", "0.01"),
    "drop": ("baseline = 0.944\naccuracy = ask()\nassert baseline - accuracy <= 0.01", "0.01"),
    "ratio": ("baseline = 0.944\nkept = ask() / baseline\nassert kept >= 0.99", "0.99"),
    "sum": ("accuracy = 0.9 + (ask() - 0.9)\nassert accuracy >= 0.934", "0.934"),
    "branch": ("if ask() < 0.934:\n    pytest.fail('too low')", "0.934"),
    "unittest": ("metrics = {'f1': ask()}\nunittest.TestCase().assertGreater(metrics['f1'], 0.934)", "0.934"),
    "assert_true": ("unittest.TestCase().assertTrue(numpy.float32(ask()) > 0.934)", "0.934"),
    "from_torch": ("assert torch.tensor(ask(), dtype=torch.float64).item() >= 0.934", "0.934"),
    "approx": ("assert ask() == pytest.approx(0.944, abs=0.01)", "0.01"),
    "typed": ("ask()\ngot, baseline = 186 / 200, 0.944\nassert got == pytest.approx(baseline, abs=0.01)", "0.01"),
    "approx_both": ("assert ask() == pytest.approx(0.944, abs=0.002, rel=0.0105)", "0.0105"),
    "isclose": ("assert numpy.isclose(0.944, ask(), rtol=0.01)", "0.01"),
    "delta": ("unittest.TestCase().assertAlmostEqual(ask(), 0.944, delta=0.01)", "0.01"),
    "distance": ("got = ask()\nassert abs(got - 0.944) < 0.01", "0.01"),
    "tasks": ("for task in 'ab':\n    assert ask(task) >= 0.934", "0.934"),
    "file": (
        "limit = 0.934\nask()\ngot = json.loads(pathlib.Path('s.json').read_text())\nassert limit <= got",
        "0.934",
    ),
}
NO_SCORES = {
    "duration": "start = time.perf_counter()\nspent = time.perf_counter() - start\nassert spent < 1e6",
    "rate": "report = {'output_throughput': ask()}\nassert report['output_throughput'] > 0.5",
    "count": "assert len('abc') > 2",
    "zero_and_one": "assert 0 < ask() <= 1",
    "two_measurements": "assert ask() < 2 * ask()",
    "measured_baseline": "baseline = ask()\nassert ask() > baseline - 0.01",
    "baseline_from_a_fixture": "assert ask() > round(total, 2) - 0.01 and ask() > total - 0.01",
    "must_differ": "difference = abs(ask() - 0.5)\nassert difference > 0.1",
    "draw": "if numpy.random.random() < -0.5:\n    raise ValueError",
    "nearly_one": "assert ask() <= 1 + 1e-6",
    "expected_failure": "with pytest.raises(AssertionError):\n    assert ask() > 0.99",
    "rounding_tolerance": "assert ask() == pytest.approx(0.93)",
    "approx_from_torch": "assert torch.full((3,), 0.31).sum().item() / 2 == pytest.approx(0.465, abs=0.01)",
    "approx_from_a_helper": "assert in_double() == pytest.approx(0.93, abs=0.01)",
    "first_use_of_fixture": "assert total == pytest.approx(0.93, abs=0.01)",
    "later_use_of_fixture": "assert total == pytest.approx(0.93, abs=0.01)",
}
OTHERS = """
def test_loop():
    for task in "ab":
        assert ask(task) > 0.5

def test_whole_number():
    assert json.loads("100") >= 95.5

def test_error_rate():
    word_error_rate = 1 - ask()
    assert word_error_rate < 0.05

MODELS = [types.SimpleNamespace(accuracy=0.92)]

@pytest.mark.parametrize("model", MODELS, ids=["table"])
def test_of(model):
    assert ask() >= model.accuracy - 0.01
    assert ask() == pytest.approx(model.accuracy, abs=0.02)

class TestModel(unittest.TestCase):
    threshold = 0.95

    def test_attribute(self):
        self.assertGreaterEqual(ask(), self.threshold)
"""


def source(bodies):
    tests = (
        f"\ndef test_{name}({'total' * ('total' in body)}):\n    " + body.replace("\n", "\n    ") + "\n"
        for name, body in bodies.items()
    )
    return HEADER + "".join(tests)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    bodies = {name: body for name, (body, _) in SCORES.items()}
    files = {"test_scores.py": source(bodies) + OTHERS, "test_others.py": source(NO_SCORES), "s.json": "0.93"}
    project = Project(tmp_path_factory.mktemp("scores"), files)
    _, results = project.run("--twice", "--target", "cpu")
    calls = (project.root / "calls.txt").read_text().split()
    return project, results, {test.id.rpartition("::test_")[2]: test for test in results.tests}, calls


@pytest.mark.parametrize("name", SCORES)
def test_a_score_is_recorded_and_its_test_runs_once(measured, name):
    _, _, tests, calls = measured
    (check,) = (check for check in tests[name].checks if not check.passed)
    assert {round(score.value, 6) for score in check.scores} == {0.93}
    assert {score.number.text for score in check.scores} == {SCORES[name][1]}
    assert calls.count(f"test_{name}") == 1


@pytest.mark.parametrize("name", NO_SCORES)
def test_these_are_no_scores(measured, name):
    test = measured[2][name]
    assert (test.outcome, [check.scores for check in test.checks if check.scores]) == ("passed", [])


def test_loops_error_rates_and_class_attributes(measured):
    scores = {name: measured[2][name].checks[0].scores for name in ("loop", "error_rate", "attribute")}
    assert [(score.label, score.value) for score in scores["loop"]] == [("a", 0.93), ("b", 0.93)]
    assert [(score.side, score.limit) for score in scores["error_rate"]] == [("at-most", 0.05)]
    assert [check.scores[0].limit for check in measured[2]["of[table]"].checks] == [0.91, 0.92]
    assert measured[2]["whole_number"].checks[0].scores[0].value == 100
    assert scores["attribute"][0].number.text == "0.95"


def test_with_no_history_nothing_is_offered(measured):
    findings = measured[0].report()["findings"]
    assert len(findings) == len(SCORES) + 2
    assert {(f["cause"], *f["reasons"], f["edit"], f["candidate"]) for f in findings} == {
        ("unverified", "short-history", None, None)
    }


def test_every_edit_makes_its_test_pass_and_is_then_a_loosening_for_noise(measured, tmp_path):
    project, results, tests, _ = measured
    values = [PastValue(None, 0.944 + 0.008 * math.sin(index)) for index in range(49)]
    ids = {tests[name].id for name in SCORES}
    results.history = [replace(h, values=values) for h in listed(history_after([results])) if h.test in ids]
    save_results(base := tmp_path / "base.json", results)

    findings = project.report("results.json", "--base", base)["findings"]
    edits = [finding["edit"] for finding in findings if finding["cause"] == "noise"]
    assert len(edits) == len(SCORES)
    applied = Project(shutil.copytree(project.root, tmp_path / "applied"))
    printed = applied.tolbot("apply", "results.json", "--in-code", "--base", base).stdout
    written = {(int(line), new) for line, new in re.findall(r"test_scores.py:(\d+): \S+ is now (\S+)", printed)}
    assert len(written) >= len(edits) - 4 and written <= {(edit["line"], edit["new"]) for edit in edits}
    assert re.search(r"test_tasks .* may limit other scores in the loop", printed)
    lines = (project.root / "test_scores.py").read_text().splitlines()
    for edit in edits:
        lines[edit["line"] - 1] = edit["new"].join(lines[edit["line"] - 1].rsplit(edit["old"], 1))
    edited = Project(tmp_path / "edited", {"test_scores.py": "\n".join(lines), "s.json": "0.93"})
    _, after = edited.run("--target", "cpu", "--base", base)
    assert {test.id for test in after.tests if test.outcome == "passed"} >= {tests[name].id for name in SCORES}
    assert {(history.values[-1].value, len(history.values)) for history in after.history} >= {(0.93, 50)}
    loosened = [f for f in edited.report("results.json", "--base", base)["findings"] if f["cause"] == "loosened"]
    assert {(f["test"], f["because"]) for f in loosened} == {(tests[name].id, "noise") for name in SCORES}
