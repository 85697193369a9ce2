"""`tolbot run` beside pytest-cov, -randomly, -rerunfailures, -timeout and -xdist."""

import os
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest

from support.project import REPOSITORY, Project
from support.samples import by_name, findings_by_name

PLUGINS = REPOSITORY / ".tools" / "plugins"
pytestmark = pytest.mark.skipif(not (PLUGINS / ".ready").exists(), reason="run `make plugins`")

SUITE = """
    import random, signal
    import numpy as np, pytest, torch

    @pytest.fixture
    def drawn(): return random.random() + np.random.rand()

    @pytest.mark.parametrize("n", range(4))
    def test_draw(n, drawn):
        x = torch.rand(1) + drawn + random.random() + np.random.rand()
        assert torch.allclose(x, torch.zeros(1), atol=9)

    def test_rounding():
        with open("timers", "a") as file:
            print(signal.getitimer(signal.ITIMER_REAL)[0] > 0, file=file)
        a = torch.from_numpy(np.random.randn(32, 32)).bfloat16()
        torch.testing.assert_close((a @ a).double(), a.double() @ a.double(), atol=1e-4, rtol=0)

    def test_logic():
        x = torch.randn(64)
        torch.testing.assert_close(x.var(correction=0), x.var())
"""
TROUBLE = """
    import time
    import pytest, torch
    attempts = {"check": 0, "download": 0}

    def test_flaky_check():
        attempts["check"] += 1
        assert torch.allclose(torch.tensor(attempts["check"] / 2), torch.ones(()))

    def test_flaky_download():
        attempts["download"] += 1
        assert torch.allclose(torch.ones(1), torch.ones(1))
        if attempts["download"] == 1:
            raise ConnectionError

    @pytest.mark.timeout(0.2, func_only=True)
    def test_hang(): time.sleep(60)
"""
OPTIONS = ["--cov=.", "--cov-report=xml", "--junitxml=junit.xml", "--reruns=1", "--timeout=300"]
TIMER_ON_THE_CALL = "[pytest]\ntimeout_func_only = true\ntimeout_method = signal\n"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return by_name(Project(tmp_path_factory.mktemp("alone"), {"test_a.py": SUITE}).run("--no-diagnose")[1])


@pytest.fixture(scope="module", params=[[], ["-n", "2"]], ids=["serial", "xdist"])
def beside(request, tmp_path_factory):
    files = {"test_a.py": SUITE, "test_b.py": TROUBLE, "pytest.ini": TIMER_ON_THE_CALL}
    project = Project(tmp_path_factory.mktemp("beside"), files)
    path = os.pathsep.join(filter(None, [str(PLUGINS), os.environ.get("PYTHONPATH")]))
    done, results = project.run("--", *OPTIONS, *request.param, env={"PYTHONPATH": path})
    assert (done.returncode, results.complete, results.problem) == (1, True, None), done.stderr
    return project, by_name(results), findings_by_name(project.report())


def test_outcomes_and_inputs_are_the_same(alone, beside):
    _, tests, _ = beside
    for name, expected in alone.items():
        assert tests[name].outcome == expected.outcome
        assert [(c.name, c.calls, c.stats.max_abs) for c in tests[name].checks] == [
            (c.name, c.calls, c.stats.max_abs) for c in expected.checks
        ]


def test_the_shuffle_follows_the_runs_seed(beside):
    assert "Using --randomly-seed=0\n" in (beside[0].root / "results.pytest.log").read_text()


def test_failures_are_diagnosed_and_a_rerun_hides_no_failing_check(beside):
    _, tests, findings = beside
    assert {name: finding["cause"] for name, (finding,) in findings.items()} == {
        "test_rounding": "rounding",
        "test_logic": "logic",
        "test_flaky_check": "nondeterministic",
        "test_hang": "error",
    }
    assert findings["test_rounding"][0]["suggestion"]["evidence"]["inputs"] == 16
    assert tests["test_flaky_download"].outcome == "passed"
    assert "Timeout" in tests["test_hang"].failure.message


def test_only_the_real_run_is_timed(beside):
    timers = (beside[0].root / "timers").read_text().split()
    assert (timers[:2], set(timers[2:])) == (["True", "True"], {"False"})


def test_replays_leave_the_reports_alone(beside):
    project, tests, _ = beside
    assert {path.name for path in project.root.iterdir() if path.is_file()} == {
        *("pytest.ini", "test_a.py", "test_b.py", "timers", "results.json", "results.pytest.log"),
        *(".coverage", "coverage.xml", "junit.xml"),
    }
    assert {case.get("name") for case in ElementTree.parse(project.root / "junit.xml").iter("testcase")} == set(tests)
    covered = ElementTree.parse(project.root / "coverage.xml").iter("class")
    assert {file.get("filename"): file.get("line-rate") for file in covered} == {"test_a.py": "1", "test_b.py": "1"}
    with closing(sqlite3.connect(project.root / ".coverage")) as data:
        assert len(data.execute("select distinct file_id from line_bits").fetchall()) == 2
