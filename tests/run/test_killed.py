"""However `tolbot run` is stopped, its results are readable and never pass, and no process is left behind."""

import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest

from support.project import PATIENT, Project
from tolbot.model.results_file import load_results

# The test, or its replay, starts a process and then hangs. Both hold a lock for as long as they live.
SUITE = """
    import fcntl, os, pathlib, subprocess, sys, time
    import pytest, torch

    @pytest.fixture
    def resource():
        yield
        pathlib.Path("torn-down").touch()

    def test_ok():
        assert torch.allclose(torch.ones(2), torch.ones(2))

    def test_stuck(resource):
        if os.environ["MOMENT"] == "diagnosis" and not os.path.exists("torn-down"):
            assert torch.allclose(torch.ones(2), torch.zeros(2))
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_SH)
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], pass_fds=[lock.fileno()])
        pathlib.Path("stuck").touch()
        time.sleep(900)
"""
# Seconds after which a test that hangs fails.
NEVER = 600
STOPS = {
    "SIGKILL": lambda pid: os.kill(pid, signal.SIGKILL),
    "SIGKILL of the group": lambda pid: os.killpg(pid, signal.SIGKILL),
    "SIGTERM": lambda pid: os.kill(pid, signal.SIGTERM),
    "Ctrl-C": lambda pid: os.killpg(pid, signal.SIGINT),
}


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met


def is_free(lock):
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize(
    ("stop", "moment"),
    [
        ("SIGKILL", "xdist"),
        ("SIGKILL", "diagnosis"),
        ("SIGKILL of the group", "test"),
        ("SIGTERM", "test"),
        ("Ctrl-C", "test"),
        ("Ctrl-C", "diagnosis"),
    ],
)
def test_a_stopped_run(tmp_path, stop, moment):
    project, out, scratch = Project(tmp_path, {"test_a.py": SUITE}), tmp_path / "results.json", tmp_path / "scratch"
    scratch.mkdir()
    workers = ["--", "-n", "1"] if moment == "xdist" else []
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    with subprocess.Popen(
        [sys.executable, *PATIENT, "run", "--device", "cpu", "--out", out, *workers],
        cwd=tmp_path,
        env={**inherited, "MOMENT": moment, "TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts a background job with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        reached = eventually(lambda: (tmp_path / "stuck").exists() and "test_ok" in out.read_text(), NEVER)
        STOPS[stop](process.pid)
        errors = process.communicate(timeout=NEVER)[1]
    assert reached and "Traceback" not in errors, errors
    assert eventually(lambda: is_free(tmp_path / "lock"), NEVER)
    results = load_results(out)
    assert (results.complete, results.tests[0].outcome, project.report()["verdict"]) == (False, "passed", "fail")
    if moment == "diagnosis":
        (message,) = (one["message"] for one in project.report()["findings"] if one["cause"] == "unverified")
        assert "The run ended before it was diagnosed" in message
    if "SIGKILL" not in stop:
        assert process.returncode == 128 + (signal.SIGTERM if stop == "SIGTERM" else signal.SIGINT)
        assert "marked incomplete" in errors
        assert (tmp_path / "torn-down").exists()
        assert not list(scratch.glob("tolbot-*"))
