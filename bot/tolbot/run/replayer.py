"""Starts a replay process and asks it for replays."""

import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from msgspec.structs import replace

from tolbot.protocol.job import Job
from tolbot.protocol.journal import JournalReader, Refused
from tolbot.protocol.replays import OutOfBudgetError, Release, Replay, ReplayError, Request
from tolbot.run.launch import launch
from tolbot.run.processes import GuardedProcess
from tolbot.run.supervisor import describe_exit

# The shadow stops by itself at the deadline. This is for it to say so.
_GRACE_SECONDS = 5
_SECONDS_TO_TEAR_DOWN = 60
# The system call takes milliseconds, in 32 bits. This is 23 days.
_LONGEST_WAIT = 2e6


class Replayer:
    """Starts its process on first use, and again after a replay has crashed it, hung or spoilt the device."""

    def __init__(self, job: Job, scratch: Path, deadline: float) -> None:
        self._job, self._scratch, self._deadline = job, scratch, deadline
        self._live: tuple[GuardedProcess, Path, Connection] | None = None
        # For each test, a key that it shares with those that use the same fixtures.
        self.sharing: dict[str, str] = {}
        self._ready = False
        self._broken: ReplayError | None = None

    def start(self) -> None:
        """Returns at once, so that two processes can start side by side."""
        if self._live is None and self._broken is None:
            ours, theirs = Pipe()
            job = replace(self._job, channel=theirs.fileno())
            extra = ["--tb=no", f"--basetemp={mkdtemp(dir=self._scratch)}"]
            self._live = *launch(job, self._scratch, self._scratch / "replays.log", extra), ours
            self._ready = False
            theirs.close()

    def wait_until_ready(self, least_seconds: float = 0) -> None:
        self.start()
        if not self._ready and self._broken is None:
            try:
                self.sharing = self._receive(max(self._deadline - time.monotonic(), least_seconds), "diagnose-seconds")
                self._ready = True
            except ReplayError as error:
                self._broken = error
        if self._broken:
            raise self._broken

    def replay(self, request: Request, setting: str) -> Replay:
        """`setting` names the budget that `request.seconds` is the rest of."""
        self.wait_until_ready()
        answer: Replay | None = self._receive(request.seconds + _GRACE_SECONDS, setting, request)
        if answer is None:
            raise ReplayError("a replay did not collect the test again under the same id")
        if answer.spoilt:
            self.close()
        return answer

    def release(self) -> set[str]:
        """Tears the kept fixtures down. Returns the tests that used one whose teardown failed."""
        with suppress(ReplayError):
            if self._live and self._ready:
                return set(self._receive(_SECONDS_TO_TEAR_DOWN, "diagnose-seconds", Release()))
        return set()

    def close(self) -> None:
        if self._live:
            process, _, channel = self._live
            self._live = None
            channel.close()
            process.kill()
            process.wait()

    def _receive(self, seconds: float, setting: str, request: Request | Release | None = None) -> Any:
        assert self._live
        process, folder, channel = self._live
        try:
            if request:
                channel.send(request)
            if channel.poll(min(max(seconds, 0), _LONGEST_WAIT)):
                return channel.recv()
        except (EOFError, ConnectionError):
            self.close()
            for event in JournalReader(folder).news():
                if isinstance(event, Refused):
                    raise ReplayError(f"a replay did not start: {event.message.rstrip('.')}") from None
            raise ReplayError(f"a replay ended its process ({describe_exit(process.returncode)})") from None
        self.close()
        raise OutOfBudgetError(f"diagnosis ran out of time (`{setting}`)")
