"""Starts a replay process and asks it for replays."""

import subprocess
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from msgspec.structs import replace

from tolbot.protocol.job import Job
from tolbot.protocol.journal import Broke, JournalReader, Refused
from tolbot.protocol.replays import Entered, OutOfBudgetError, Release, Replay, ReplayError, ReplayRequest, out_of_time
from tolbot.run.launch import launch
from tolbot.run.processes import GuardedProcess
from tolbot.run.supervisor import describe_exit

# A shadow replay stops by itself at the deadline. This gives it time to report that.
_GRACE_SECONDS = 5
_SECONDS_TO_TEAR_DOWN = 60
_POLL_SECONDS = 0.5


class Replayer:
    """One replay process. It starts on first use, and again after a replay crashes, hangs or loses the device."""

    def __init__(self, job: Job, scratch: Path, deadline: float, seconds_to_start: float) -> None:
        self._job, self._scratch, self.deadline, self._seconds_to_start = job, scratch, deadline, seconds_to_start
        self._live: tuple[GuardedProcess, Path, Connection] | None = None
        # For each test, a key that it shares with those that use the same fixtures.
        self.fixture_keys: dict[str, str] = {}
        # The tests that used a cached fixture whose teardown failed.
        self.teardown_suspects: set[str] = set()
        # Whether the last replay got past the test's set-up.
        self.entered_the_test = False
        self._ready, self._ready_by = False, 0.0
        self._start_error: ReplayError | None = None

    @property
    def was_started(self) -> bool:
        """Returns whether the process is running, or failed to start and has not been closed since."""
        return bool(self._live or self._start_error)

    def start(self) -> None:
        """Starts the process without waiting for it, so that two can start side by side."""
        if not self.was_started:
            ours, theirs = Pipe()
            job = replace(self._job, channel=theirs.fileno())
            extra = ["--tb=no", f"--basetemp={mkdtemp(dir=self._scratch)}"]
            self._live = *launch(job, self._scratch, self._scratch / "replays.log", extra), ours
            self._ready, self._ready_by = False, time.monotonic() + self._seconds_to_start
            theirs.close()

    def wait_until_ready(self, least_seconds: float = 0) -> None:
        """Waits until the process has collected its tests, allowing `least_seconds` even past the deadline.

        A process that did not start raises the same `ReplayError` each time, and is not tried again until it is closed.
        """
        self.start()
        self.entered_the_test = False
        if not self._ready and self._start_error is None:
            timeout_error = out_of_time("diagnose-seconds")
            if self._ready_by < self.deadline:
                timeout_error = OutOfBudgetError("a replay's process did not start in time (`diagnose-test-seconds`)")
            seconds = min(self._ready_by, self.deadline) - time.monotonic()
            try:
                self.fixture_keys = self._receive(max(seconds, least_seconds), timeout_error)
                self._ready = True
            except ReplayError as error:
                self._start_error = error
        if self._start_error:
            raise self._start_error

    def replay(self, request: ReplayRequest, setting: str) -> Replay:
        """Runs one replay. `setting` names the budget that `request.seconds` comes from, for the error on a timeout."""
        self.wait_until_ready()
        answer: Replay | None = self._receive(request.seconds + _GRACE_SECONDS, out_of_time(setting), request)
        if answer is None:
            raise self._last_error() or ReplayError("a replay did not collect the test again under the same id")
        if answer.device_lost:
            self.close()
        return answer

    def release(self) -> None:
        """Tears the cached fixtures down."""
        with suppress(ReplayError):
            if self._live and self._ready:
                self.teardown_suspects |= self._receive(
                    _SECONDS_TO_TEAR_DOWN, out_of_time("diagnose-seconds"), Release()
                )

    def close(self) -> None:
        self._start_error = None
        if self._live:
            process, _, channel = self._live
            self._live = None
            channel.close()
            process.kill()
            process.wait()

    def _receive(
        self, seconds: float, timeout_error: ReplayError, request: ReplayRequest | Release | None = None
    ) -> Any:
        """Sends `request`, if given, and returns the next answer. A timeout or a crash ends the process and raises."""
        assert self._live
        process, _, channel = self._live
        end, error = time.monotonic() + seconds, timeout_error
        try:
            if request:
                channel.send(request)
            while True:
                left = max(end - time.monotonic(), 0)
                if channel.poll(min(left, _POLL_SECONDS)):
                    if not isinstance(message := channel.recv(), Entered):
                        return message
                    self.entered_the_test = True
                elif process.poll() is not None:  # A process that it forked holds the channel open.
                    raise EOFError
                elif not left:
                    break
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            how = "it closed tolbot's socket" if process.returncode is None else describe_exit(process.returncode)
            error = self._last_error(ended=True) or ReplayError(f"a replay ended its process ({how})")
        self.close()
        raise error

    def _last_error(self, *, ended: bool = False) -> ReplayError | None:
        """Returns the last error that the process reported: with `ended`, one that ended it; else one in collection."""
        assert self._live
        for event in reversed(list(JournalReader(self._live[1]).new_events())):
            match event:
                case Refused(message):
                    return ReplayError(f"a replay did not start: {message.rstrip('.')}")
                case Broke(message, in_collection) if in_collection != ended:
                    where = "could not collect the test again, and stopped" if in_collection else "ended its process"
                    return ReplayError(f"a replay {where} with {message.rstrip('.')}")
        return None
