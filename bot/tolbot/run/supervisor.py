"""Runs pytest to the end of a suite, starting it again after a test crashes or hangs."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from tolbot.model.collection import SuiteCollection
from tolbot.model.errors import InputError, NothingMeasuredError
from tolbot.model.results import Failure, Machine, TestResult
from tolbot.model.text import without_colour
from tolbot.protocol import journal
from tolbot.protocol.job import Job
from tolbot.run.launch import launch

_POLL_SECONDS = 0.2
_SECONDS_TO_EXIT = 30
_SECONDS_TO_TEAR_DOWN = 3
# Start-up and collection get at least this long, however short the limit for a test is.
SECONDS_TO_START = 600
_USAGE_ERROR, _NO_TESTS = 4, 5


class Supervisor:
    """One pass over a suite: it follows pytest's journal, enforces the timeouts and gathers the results."""

    def __init__(self, job: Job, scratch: Path, log: Path, timeout: float) -> None:
        self.tests: dict[str, TestResult] = {}
        # The collected tests, each with its position among its function's parameters.
        self.planned: dict[str, int] = {}
        self.machine: Machine | None = None
        self.root: Path | None = None
        self.collection: SuiteCollection | None = None
        self.used_device = False
        # How long pytest took to start and collect.
        self.seconds_to_start = 0.0
        self._began = time.monotonic()
        # Why the suite did not run to its end.
        self.problem: str | None = None
        self._job, self._scratch, self._log, self._timeout = job, scratch, log, timeout
        # The process id and start time of each test in progress.
        self._running: dict[str, tuple[int, float]] = {}
        self._renamed: dict[str, str] = {}
        self._status: int | None = None
        self._hung_at_exit = self._left_early = False
        self._session_error: str | None = None
        self._unreported: list[TestResult] = []

    def run(self, on_results: Callable[[list[TestResult]], None]) -> None:
        """Runs the suite, and passes the new results to `on_results` as tests end.

        Each restart has fewer tests to run than the process before it, so restarts end.
        """
        job = self._job
        while True:
            known = len(self.tests)
            code = self._run_process(job, on_results)
            left = {test: place for test, place in self.planned.items() if test not in self.tests}
            lost_a_test = self._left_early or any(_is_lost(test) for test in list(self.tests.values())[known:])
            if not (left and lost_a_test) or left == job.remaining:
                break
            job = replace(job, remaining=left)
        self.tests.update((test, TestResult(id=test, outcome="missing")) for test in left)
        self._explain_exit(code, len(left), lost_a_test)

    def _run_process(self, job: Job, on_results: Callable[[list[TestResult]], None]) -> int:
        """Runs one pytest process to its end. Returns its exit code, or 0 if it finished and then hung at exit."""
        process, folder = launch(job, self._scratch, self._log)
        self._hung_at_exit = self._left_early = False
        reader, last_event, self._status = journal.JournalReader(folder), time.monotonic(), None
        code = None
        # `wait` with a time-out wakes every few milliseconds, and each time stalls the test's threads.
        waiter = threading.Thread(target=process.wait, daemon=True)
        try:
            waiter.start()
            while code is None:
                waiter.join(_POLL_SECONDS)
                code = process.returncode
                for event in reader.new_events():
                    self._handle(event)
                    last_event = time.monotonic()
                self._enforce_timeouts(process, time.monotonic() - last_event)
                for test in list(self._running) if code is not None else ():
                    self._record_lost(test, "crash", f"The test ended its process: {describe_exit(code or 0)}.")
                on_results(self._unreported)
                self._unreported = []
            return 0 if self._hung_at_exit else code
        except (KeyboardInterrupt, SystemExit):
            process.interrupt(_SECONDS_TO_TEAR_DOWN)
            raise
        finally:
            process.kill()
            process.wait()

    def _handle(self, event: journal.Event) -> None:
        match event:
            case journal.Started(root, machine):
                self.root, self.machine = Path(root), machine
            case journal.Collected(tests, collection) if self.collection is None:
                self.planned, self.collection = tests, collection
                self.seconds_to_start = time.monotonic() - self._began
            case journal.Renamed(renamed):
                self._renamed = renamed
            case journal.Began(test, pid):
                self._running[self._renamed.get(test, test)] = pid, time.monotonic()
            case journal.Ended(result, used_device, ends_process):
                self.used_device |= used_device
                self._left_early |= ends_process
                result.id = self._renamed.get(result.id, result.id)
                self._record(result)
            case journal.WorkerDied(test):
                self._record_lost(self._renamed.get(test, test), "crash", "The test ended its pytest-xdist worker.")
            case journal.Finished(status):
                self._status = status
                self._running.clear()  # Stopped by `pytest.exit` or an interrupt, which is no crash.
            case journal.Broke(message):
                self._session_error = message
            case journal.Refused(message, exit_code):
                raise (InputError if exit_code == InputError.exit_code else NothingMeasuredError)(message)

    def _enforce_timeouts(self, process: subprocess.Popen[bytes], silence: float) -> None:
        """Kills a test that is over its limit, and pytest itself after too many seconds of `silence` in the journal."""
        for test, (pid, began) in list(self._running.items()):
            if time.monotonic() - began > self._timeout:
                _kill(pid)
                message = f"The test was stopped after {self._timeout:g} s. `timeout` in [tool.tolbot] sets the limit."
                self._record_lost(test, "timeout", message)
        if silence > (max(self._timeout, SECONDS_TO_START) if self._status is None else _SECONDS_TO_EXIT):
            self._hung_at_exit = self._status is not None
            process.kill()

    def _record_lost(self, test: str, kind: Literal["crash", "timeout"], message: str) -> None:
        self._record(TestResult(id=test, outcome="failed", failure=Failure(kind=kind, message=message)))

    def _record(self, result: TestResult) -> None:
        """Stores a test's result. If two tests have one id, a failure replaces any other outcome."""
        self._running.pop(result.id, None)
        earlier = self.tests.get(result.id)
        if earlier is None or (result.outcome == "failed" and earlier.outcome != "failed"):
            self.tests[result.id] = result
            self._unreported.append(result)
        elif (first := earlier.failure) and first.kind == "check" and result.failure not in (None, first):
            first.add_error(f"In another test of the same id: {result.failure and result.failure.message}")

    def _explain_exit(self, code: int, left: int, lost_a_test: bool) -> None:
        """Sets `problem` if pytest did not end normally, and raises if no test ran."""
        status = code or self._status or 0
        failed = any(test.outcome == "failed" for test in self.tests.values())
        if status == _USAGE_ERROR and not self.tests:
            raise InputError("pytest did not start. Correct what it says:", log_tail(self._log))
        if not self.tests and not (self.collection and self.collection.selected):
            why = "collected no test" if status == _NO_TESTS else f"ended before any test ran ({describe_exit(status)})"
            raise NothingMeasuredError(f"pytest {why}. Check the arguments after `--`.", log_tail(self._log))
        if self.collection is None:
            self.problem = f"pytest ended while it collected tests ({describe_exit(status)}). See {self._log}."
        elif left:
            self.problem = f"pytest stopped before {left} of the tests ran. See {self._log}."
        elif self._session_error:
            self.problem = f"pytest failed outside any test, with {self._session_error}. See {self._log}."
        elif status not in (0, _NO_TESTS) and not (failed and (lost_a_test or (code, status) == (0, 1))):
            self.problem = f"pytest ended with {describe_exit(status)}, which no test explains. See {self._log}."


def describe_exit(code: int) -> str:
    with suppress(ValueError):
        if code < 0:
            return f"signal {signal.Signals(-code).name}"
    return f"exit code {code}"


def log_tail(log: Path) -> list[str]:
    """Returns the last lines of pytest's log, without colours or control characters."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 4000, 0))
        text = re.sub(r"[\x00-\x08\x0b-\x1f]", "", without_colour(file.read().decode(errors="replace")))
    return text.strip().splitlines()[-12:]


def _is_lost(test: TestResult) -> bool:
    """Returns whether the test crashed or timed out, which ends its process."""
    return test.failure is not None and test.failure.kind in ("crash", "timeout")


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
