"""Replay processes that can't run side by side, don't start, or end early."""

import math
import socket
from unittest.mock import Mock

import pytest

from support.builders import case, check
from support.project import Project
from support.samples import findings_by_name
from tolbot.protocol.replays import Replay
from tolbot.run.concurrency import Concurrency

SUITE = """
    import torch

    def product():
        a, b = torch.randn(32, 32), torch.randn(32, 32)
        torch.testing.assert_close(a @ b, (a.double() @ b.double()).float(), atol=1e-7, rtol=0)

    def test_one(): product()
"""
LISTENERS = {
    "at the start": """
    def pytest_sessionstart(session): session.listener = listen()
    """,
    "in a shared fixture": """
    @pytest.fixture(scope="session", autouse=True)
    def listener():
        with listen():
            yield
    """,
}
# The run itself leaves the file that tells a replay from it.
IN_A_REPLAY = """
    import os, pathlib, time, pytest
    REPLAY = pathlib.Path("ran").exists()
    pathlib.Path("ran").touch()
"""


@pytest.mark.parametrize("where", LISTENERS)
def test_processes_that_need_one_port_take_turns(tmp_path, where):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    conftest = f"""
    import socket, pytest
    def listen(): return socket.create_server(("127.0.0.1", {port}))
    def pytest_runtestloop(): print(file=open("starts", "a"))
    """
    more = "".join(f"    def test_{n}(): product()\n" for n in range(5))
    project = Project(tmp_path, {"conftest.py": conftest + LISTENERS[where], "test_a.py": SUITE + more})
    project.run()
    assert [bool(finding["suggestion"]) for finding in project.report()["findings"]] == [True] * 6
    assert len((tmp_path / "starts").read_text()) < 10  # Taking turns for each test would need over 12.


@pytest.mark.parametrize(
    ("outcome", "error", "reached", "takes_turns"),
    [("skipped", None, 0, True), ("failed", "OSError", 1, True), ("failed", "OSError", 2, False)],
    ids=["skips", "raises between its checks", "raises after them"],
)
def test_a_test_that_stops_short_beside_another_process_is_tried_alone(outcome, error, reached, takes_turns):
    concurrency = Concurrency(math.inf, takes_turns=False)
    own, other = concurrency.add(Mock()), concurrency.add(Mock())

    def ask():
        result = case(*[check()] * (2 if other.close.called else reached))
        result.outcome = outcome
        return Replay(result=result, error=error, operand_hashes={}, required={})

    assert (len(concurrency.answer(own, ask, 2).result.checks), concurrency.takes_turns) == (2, takes_turns)


def only_finding(folder, conftest, settings=""):
    files = {"conftest.py": IN_A_REPLAY + conftest, "test_a.py": SUITE, "pyproject.toml": f"[tool.tolbot]\n{settings}"}
    project = Project(folder, files)
    project.run()
    (finding,) = findings_by_name(project.report())["test_one"]
    assert (finding["cause"], finding["suggestion"]) == ("unverified", None)
    return finding


@pytest.mark.parametrize(
    ("conftest", "said"),
    [
        ("if REPLAY: raise OSError('no licence')", "OSError: no licence"),
        ("if REPLAY: raise SystemExit('in use')", "SystemExit: in use"),
        ("def pytest_runtest_makereport(): assert not REPLAY, 'locked'", "AssertionError: locked"),
        ("def pytest_runtest_call(): REPLAY and pytest.exit('enough')", "Exit: enough"),
        ("def pytest_generate_tests(): 1 / (not REPLAY)", "ZeroDivisionError: division by zero"),
        ("def pytest_runtest_call(): REPLAY and (os._exit(7) if os.fork() else time.sleep(9e3))", "exit code 7"),
    ],
    ids=["import", "exit at import", "hook", "exit", "collection", "beside a fork"],
)
def test_the_finding_says_what_ended_a_replay(tmp_path, conftest, said):
    finding = only_finding(tmp_path, f"    {conftest}")
    assert finding["reasons"] == ["replay-failed"]
    assert said in finding["message"]


def test_a_start_that_hangs_is_ended_by_the_tests_budget(tmp_path):
    hang = "    def pytest_sessionstart(): time.sleep(9e3 * REPLAY)"
    finding = only_finding(tmp_path, hang, "diagnose-test-seconds = 1")
    assert finding["reasons"] == ["out-of-time"]
    assert "did not start in time (`diagnose-test-seconds`)" in finding["message"]
