"""Selections, restarts, errors around a test and what replays leave, through real runs."""

import json

import pytest

from support.builders import case, check, results
from support.project import Project
from support.random_suites import HELPERS, SHARED
from support.samples import by_name, findings_by_name
from tolbot.model.results_file import load_results, save_results

SUITE = """
import pathlib, tempfile

@pytest.mark.parametrize("f", [lambda: os._exit(1), lambda: ok()], ids=str)
def test_address(f): f()

@pytest.mark.parametrize("n", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_by_addopts(n): rounding()

@pytest.mark.parametrize("n", [1, 2, 3, "dropped"])
def test_by_conftest(n): rounding()

def test_once(): os.mkdir("made"); rounding()

def test_saves(tmp_path):
    torch.manual_seed(0)
    (tmp_path / "large").touch(), pathlib.Path(tempfile.mkdtemp(), "large").touch()
    copies = len(list(pathlib.Path(os.environ["TMPDIR"]).rglob("large")))
    print(torch.randn(1).item(), copies, file=open("saved", "a"))
    rounding()

@pytest.fixture(scope="module")
def pool():
    held = []
    yield held
    assert not held, "leaked"
def test_leaks(pool): pool.append(1); ok()
def test_last(pool): rounding()
"""
FILES = {
    "test_a.py": HELPERS + SUITE,
    "conftest.py": "def pytest_collection_modifyitems(items): items[:] = [i for i in items if 'dropped' not in i.name]",
    "pytest.ini": "[pytest]\nmarkers = slow\naddopts = --lf -m 'not slow'\n",
    "pyproject.toml": "[tool.tolbot]\ndiagnose-seconds = 1e9\ndiagnose-test-seconds = 1e9\n",
    ".pytest_cache/v/cache/lastfailed": json.dumps({"test_a.py::test_once": True}),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"), FILES)
    done, _ = project.run(env={"TMPDIR": str(tmp_path_factory.mktemp("temporary"))})
    assert done.returncode == 1, done.stderr
    project.results, project.shown = load_results(project.root / "results.json"), done.stdout
    project.found = findings_by_name(project.report())
    return project


def test_results_say_what_was_left_out_and_the_cache_leaves_out_nothing(project):
    collection = project.results.collection
    assert (collection.collected, collection.selected, len(project.results.tests)) == (14, 12, 12)
    assert collection.left_out == {"test_a.py::test_by_addopts": 1, "test_a.py::test_by_conftest": 1}
    assert "12 of 14 collected tests were selected" in project.shown


@pytest.mark.parametrize("name", ["test_by_addopts[1]", "test_by_conftest[1]"])
def test_no_pattern_reaches_a_parameter_that_never_ran(project, name):
    assert project.found[name][0]["suggestion"]["test"] == f"test_a.py::{name}"


def test_a_restart_finds_tests_whose_ids_changed(project):
    assert [test.outcome for test in project.results.tests if "address" in test.id] == ["failed", "passed"]
    assert project.results.problem is None


def test_a_teardown_error_stands_beside_a_failing_check(project):
    assert {finding["cause"] for finding in project.found["test_last"]} == {"rounding", "error"}
    assert "leaked" in by_name(project.results)["test_last"].failure.then


def test_a_test_that_cannot_run_twice_is_unverified(project):
    (finding,) = (one for one in project.found["test_once"] if one["check"])
    assert (finding["cause"], "FileExistsError" in finding["message"]) == ("unverified", True)


def test_replays_remove_their_folders_and_end_on_the_tests_own_input(project):
    values, copies = zip(*map(str.split, (project.root / "saved").read_text().splitlines()), strict=True)
    assert len(set(values)) > 5
    assert (values[-1], max(map(int, copies))) == (values[0], 4)


def test_shards_whose_ids_differ_do_not_add_up(tmp_path):
    suite = "@pytest.mark.parametrize('n', range(20), ids=lambda n: f'{n}-{os.getpid()}')\ndef test_a(n): ok()"
    project = Project(tmp_path, {"test_a.py": HELPERS + suite})
    assert [project.run("--shard", f"{i}/2", out=f"{i}.json")[0].returncode for i in (1, 2)] == [0, 0]
    assert [finding["reasons"] for finding in project.report("1.json", "2.json")["findings"]] == [["mixed-results"]]


@pytest.mark.parametrize("kind", ["at exit", "session"])
def test_a_failure_of_the_session_is_not_put_down_to_a_failing_test(tmp_path, kind):
    suite = f"{HELPERS}def test_a(): rounding()\n{SHARED[kind].replace('@', 'b')}"
    assert Project(tmp_path, {"test_a.py": suite}).run("--no-diagnose")[1].problem


@pytest.mark.parametrize("args", [["--shard", "0/2"], ["--no-such-option"], ["--seed", "x"], ["--base", "absent.json"]])
def test_a_refused_run_leaves_no_earlier_pass(tmp_path, args):
    project = Project(tmp_path)
    save_results(tmp_path / "results.json", results(case(check())))
    assert project.tolbot("run", *args, "--out", "results.json").returncode == 2
    assert project.report()["verdict"] == "fail"
