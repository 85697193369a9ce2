"""`tolbot run` as a process: outcomes, seeds, shards, crashes and exit codes."""

import json
import os
import signal
import subprocess
import sys
import time

import jsonschema
import pytest

from support.project import Project
from support.samples import by_name, findings_by_name
from tolbot.model.results_file import load_results
from tolbot.model.schema import load_schema

PASSING = "import torch\ndef test_ok():\n    assert torch.allclose(torch.ones(2), torch.ones(2))\n"
TROUBLE = """
    import fcntl, os, signal, time, warnings
    import pytest, torch

    def test_before(): assert torch.allclose(torch.ones(2), torch.ones(2))
    def test_crash(): os.kill(os.getpid(), signal.SIGKILL)
    def test_hang(): fcntl.flock(file := open("hanging", "w"), fcntl.LOCK_EX), time.sleep(9e3)
    def test_skip(): pytest.skip()
    def test_subtest(subtests):
        with subtests.test():
            assert False

    @pytest.mark.filterwarnings("error")
    def test_no_deterministic_kernel():
        torch.zeros(4).put_(torch.tensor([1]), torch.ones(1))

    def test_after(): assert torch.are_deterministic_algorithms_enabled()
"""
RANDOM = """
    import random
    import numpy as np, pytest, torch

    AT_IMPORT = torch.rand(1)

    @pytest.fixture(scope="module")
    def shared(): return torch.rand(1)

    @pytest.mark.parametrize("n", range(8))
    def test_draw(n, shared, record_property):
        x = torch.rand(1) + AT_IMPORT + shared + random.random() + np.random.rand()
        print("drew", n, float(x))
        assert torch.allclose(x, torch.zeros(1), atol=9)

    def test_unseeded():
        assert torch.allclose(torch.tensor(random.SystemRandom().random()), torch.zeros(()), atol=9)
"""


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["serial", "xdist"])
def test_a_crash_or_a_hang_loses_one_test(tmp_path, workers):
    project = Project(tmp_path, {"test_a.py": TROUBLE, "test_b.py": "import not_there"})
    done, results = project.run("--timeout", "10", "--", *workers)
    tests = by_name(results)
    assert {name: test.failure.kind for name, test in tests.items() if test.failure} == {
        "test_crash": "crash",
        "test_hang": "timeout",
        "test_subtest": "exception",
        "test_b.py": "collection",
    }
    assert [tests[f"test_{n}"].outcome for n in ("before", "skip", "after")] == ["passed", "skipped", "passed"]
    assert tests["test_no_deterministic_kernel"].nondeterministic_ops == ["put_"]
    assert (done.returncode, results.complete, results.problem) == (1, True, None)
    assert "Testing: " in done.stderr
    jsonschema.validate(json.loads((tmp_path / "results.json").read_text()), load_schema("results"))


def draws(results):
    return {test.id: test.checks[0].stats.max_abs for test in results.tests if "test_draw" in test.id}


def test_inputs_follow_the_seed_and_not_the_order_or_the_shard(tmp_path):
    project = Project(tmp_path, {"test_a.py": RANDOM})
    done, whole = project.run("--twice")
    shards = [project.run("--shard", f"{i}/2", out=f"{i}.json") for i in (1, 2)]
    assert [shard.returncode for shard, _ in shards] == [0, 0]
    first, second = (draws(results) for _, results in shards)
    assert first and second and not first.keys() & second.keys()
    assert first | second == draws(whole)
    assert len(set(draws(whole).values())) == 8
    assert not set(draws(project.run("--seed", "1", out="other.json")[1]).values()) & set(draws(whole).values())

    printed = project.pytest("-s", "--tolbot-seed=0", "test_a.py::test_draw[5]").stdout
    assert f"drew 5 {draws(whole)['test_a.py::test_draw[5]']}" in printed

    findings = findings_by_name(project.report())
    causes = {name: finding["cause"] for name, (finding,) in findings.items()}
    assert (done.returncode, causes) == (1, {"test_unseeded": "nondeterministic"})
    assert [suspect["evidence"] for suspect in findings["test_unseeded"][0]["suspects"]] == ["first-different-bits"]


def test_results_name_the_machine_the_commit_and_a_tests_own_flags(tmp_path):
    own = "def test_own():\n    torch.use_deterministic_algorithms(False)\n    test_ok()\n"
    project = Project(tmp_path, {"test_a.py": PASSING + own})
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    done, results = project.run()
    assert done.returncode == 0
    assert results.run.commit == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (results.run.target, results.run.machine.device) == ("cpu", "cpu")
    assert results.tests[0].flags == {}
    assert results.tests[1].flags
    assert all(results.run.machine.flags[name] != value for name, value in results.tests[1].flags.items())


def test_deterministic_algorithms_can_be_left_off(tmp_path):
    own = "def test_own():\n    assert not torch.are_deterministic_algorithms_enabled()\n"
    settings = "[tool.tolbot]\ndeterministic-algorithms = false"
    done, results = Project(tmp_path, {"test_a.py": PASSING + own, "pyproject.toml": settings}).run()
    assert (done.returncode, results.run.machine.flags["deterministic_algorithms"]) == (0, False)


@pytest.mark.parametrize(
    ("suite", "args", "code", "words"),
    [
        ("", [], 3, "collected no test"),
        ("def test_a(): pass", [], 3, "no check was seen"),
        (PASSING, ["--device", "npu"], 3, "--device npu"),
        (PASSING, ["--", "--no-such-option"], 2, "unrecognized arguments"),
    ],
    ids=["no test", "no check", "no device", "bad option"],
)
def test_measuring_nothing_is_never_a_pass(tmp_path, suite, args, code, words):
    project = Project(tmp_path, {"test_a.py": suite})
    done, _ = project.run(*args, env={"ASCEND_RT_VISIBLE_DEVICES": ""})
    assert (done.returncode, words in done.stderr) == (code, True), done.stderr
    assert project.tolbot("check", "results.json").returncode != 0


@pytest.mark.parametrize("args", [["--shard", "3/2"], ["--shard", "x"], ["--out", "tolerances.json"]])
def test_bad_usage_is_refused_before_anything_is_written(tmp_path, args):
    project = Project(tmp_path)
    before = project.entries().read_bytes()
    done = project.tolbot("run", *args)
    assert (done.returncode, args[1] in done.stderr) == (2, True)
    assert (tmp_path / "tolerances.json").read_bytes() == before


def test_tests_that_were_stopped_early_are_missing(tmp_path):
    project = Project(tmp_path, {"test_a.py": "def test_a(): assert False\n" + PASSING})
    assert [test.outcome for test in project.run("--", "-x")[1].tests] == ["failed", "missing"]


def test_a_killed_run_leaves_readable_results_that_do_not_pass(tmp_path):
    wait = "import os, time\ndef test_wait():\n    open('pid', 'w').write(str(os.getpid()))\n    time.sleep(600)\n"
    project, out = Project(tmp_path, {"test_a.py": PASSING + wait}), tmp_path / "results.json"
    command = [sys.executable, "-m", "tolbot", "run", "--device", "cpu", "--out", out]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        try:
            while process.poll() is None and not (out.exists() and "test_ok" in out.read_text()):
                time.sleep(0.1)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    results = load_results(out)
    assert (results.complete, [test.outcome for test in results.tests]) == (False, ["passed"])
    assert project.report()["verdict"] == "fail"


def test_all_commands_use_the_file_in_pytests_root_folder(tmp_path):
    failing = "import torch\ndef test_a():\n    x = torch.randn(99)\n"
    failing += "    assert torch.allclose(x.half().exp().float(), x.exp())\n"
    project = Project(tmp_path, {"tests/pytest.ini": "[pytest]\n", "tests/test_a.py": failing})
    done, results = project.run("--", "tests")
    assert (results.run.root, "root folder was tests" in done.stdout) == ("tests", True)
    assert "tests/tolerances.json" in project.tolbot("apply", "results.json").stdout
    assert not (tmp_path / "tolerances.json").exists()
    assert project.pytest("tests").returncode == 0
    assert project.report()["verdict"] == "pass"
    assert Project(tmp_path / "tests").report("../results.json")["verdict"] == "pass"


def test_a_target_that_the_settings_lack_is_refused_or_shown_for_what_it_is(tmp_path):
    project = Project(tmp_path, {"test_a.py": PASSING, "pyproject.toml": "[tool.tolbot.targets.a100]\n"})
    done = project.tolbot("run", "--target", "a10O")
    assert (done.returncode, 'Did you mean "a100"?' in done.stderr) == (2, True)
    assert "the target h100 ran on cpu, in mode strict" in project.run("--target", "h100")[0].stdout
