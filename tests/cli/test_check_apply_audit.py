"""`check`, `apply` and `audit` as real processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.builders import CODE, TEST, case, check, failing, nonfinite, results
from support.project import Project
from tolbot.model.results_file import save_results
from tolbot.model.tolerances_file import load_tolerances

FIELDS = """id test check target cause mismatched total max_abs max_rel atol rtol rmse ref_rmse multiplier
suggestion candidate"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def save(project, *tests, name="results.json", **run):
    save_results(project.root / name, results(*tests, **run))


def entries(project):
    return list(load_tolerances(project.root / "tolerances.json"))


def test_check_fails_then_apply_makes_it_pass(project):
    save(project, case(failing()), name="my results.json")
    failed = project.tolbot("check", "my results.json")
    assert (failed.returncode, failed.stdout.splitlines()[-1]) == (1, "  tolbot apply 'my results.json'")
    assert project.tolbot("apply", "my results.json").returncode == 0
    assert project.tolbot("check", "my results.json").returncode == 0


def test_json_has_every_promised_field(project):
    save(project, case(nonfinite()), case(id="t.py::b"))
    report = project.report()
    assert report["counts"] == {"tests": 2, "passed": 1, "failed": 1, "skipped": 0, "observed": 1}
    assert set(FIELDS.split()) <= report["findings"][0].keys()
    assert (report["verdict"], report["findings"][0]["max_abs"]) == ("fail", "nan")


def test_nothing_measured_is_exit_3_and_no_pass(project):
    save(project, case())
    done = project.tolbot("check", "results.json", "--format", "json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, "fail")
    assert project.tolbot("audit", "results.json").returncode == 3


def test_a_candidate_needs_its_id_and_a_reason(project):
    save(project, case(failing(None)), case(failing("logic"), id="t.py::bug"))
    bug, candidate = (finding["id"] for finding in project.report()["findings"])
    assert project.tolbot("apply", "results.json", "--reason", "in bulk").returncode == 0
    for wrong in ([candidate], [candidate, "--reason", " "], [bug, "--reason", "please"], ["nonsense"]):
        assert project.tolbot("apply", "results.json", "--only", *wrong).returncode == 2
    assert not (project.root / "tolerances.json").exists()
    project.tolbot("apply", "results.json", "--only", candidate, "--reason", "known approximation")
    assert [(entry.test, entry.reason) for entry in entries(project)] == [(TEST, "known approximation")]


def test_base_options(project):
    save(project, case(check()))
    project.write("old.json", '{"tolbot": 1, "entries": []}')
    project.entries({"test": TEST, "atol": 1, "rtol": 0}, {"test": "gone", "atol": 1, "rtol": 0})
    assert len(project.report("results.json", "--base", "results.json")["findings"]) == 1
    assert (
        len(project.report("results.json", "--base", "results.json", "--base-tolerances", "old.json")["findings"]) == 2
    )
    assert project.tolbot("check", "results.json", "--base-tolerances", "typo.json").returncode == 2


def test_the_file_is_found_from_a_subfolder(project):
    save(project, case(failing()))
    project.entries({"test": TEST, "atol": 1, "rtol": 0})
    (project.root / "sub").mkdir()
    project.root /= "sub"
    assert project.tolbot("check", "../results.json").returncode == 0


@pytest.mark.parametrize("command", [["check"], ["apply"], ["audit", "--write"]])
def test_a_malformed_file_is_exit_2_and_is_left_alone(project, command):
    save(project, case(failing()))
    text = '{"tolbot": 1, "entries": [\n{"test": "a", "reason": "r", "atoll": 1, "rtol": 0}]}'
    path = project.write("tolerances.json", text)
    done = project.tolbot(*command, "results.json")
    assert (done.returncode, done.stdout, path.read_text()) == (2, "", text)
    assert "tolerances.json:2 (entries[0].atoll)" in done.stderr


def test_applies_at_once_lose_no_entry(project):
    names = [f"{n}.json" for n in range(4)]
    for name in names:
        save(project, *(case(failing(), id=f"{name}::t{i}") for i in range(50)), name=name)
    with ThreadPoolExecutor(len(names)) as pool:
        assert [done.returncode for done in pool.map(lambda name: project.tolbot("apply", name), names)] == [0] * 4
    assert len(entries(project)) == 200


def test_a_write_that_runs_out_of_room_leaves_the_old_file_whole(project):
    pytest.importorskip("resource")
    save(project, *(case(failing(), id=f"t.py::t{i}") for i in range(50)))
    before = project.entries({"test": "kept", "atol": 1, "rtol": 0}).read_bytes()
    files = set(project.root.iterdir())
    limited = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (4096, 4096)); from tolbot.cli.app import main; main()"
    done = project.python("-B", "-c", limited, "apply", "results.json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot be written" in done.stderr
    assert ((project.root / "tolerances.json").read_bytes(), set(project.root.iterdir())) == (before, files)


def test_audit_writes_only_when_asked(project):
    save(project, case(check(0.0324, atol=5, replaced=CODE)))
    project.entries({"test": TEST, "atol": 5, "rtol": 0}, {"test": "tests/gone.py::a", "atol": 1, "rtol": 0})
    listed = project.tolbot("audit", "results.json")
    assert (listed.returncode, len(entries(project))) == (0, 2)
    assert listed.stdout.endswith("tolbot audit results.json --write\n")
    assert "1 tightened, 1 removed" in project.tolbot("audit", "results.json", "--write").stdout
    assert [(entry.test, entry.atol) for entry in entries(project)] == [(TEST, 0.07)]


def test_an_ascii_terminal_and_no_torch(project):
    save(project, case(failing(), id="t.py::größe"))
    blocked = "import sys; sys.modules.update(torch=None, numpy=None); from tolbot.cli.app import main; main()"
    for command, code in (("check", 1), ("apply", 0)):
        done = project.python("-c", blocked, command, "results.json", env={"PYTHONIOENCODING": "ascii"})
        assert (done.returncode, done.stderr) == (code, "")
    assert entries(project)[0].test == "t.py::größe"


def test_results_cannot_send_apply_out_of_the_project(tmp_path):
    project = Project(tmp_path / "project")
    save_results(project.root / "results.json", results(case(failing()), root=".."))
    assert "another root folder" in project.tolbot("apply", "results.json").stderr
    assert [path.parent.name for path in tmp_path.rglob("tolerances.json")] == ["project"]
