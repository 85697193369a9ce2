"""Runs one job on several ranks at once, for a suite that expects pytest itself to be started by `torchrun`.

Rank 0 is the process that `tolbot run` started. It starts the others, keeps them at the same test, and reports for all.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from tolbot.model.results import Failure, TestResult
from tolbot.protocol.job import Job

if TYPE_CHECKING:
    from tolbot.plugin.children.plans import ChildReport

_LOOPBACK = "127.0.0.1"
# Once a test has failed on one rank, the others may be waiting for it in a collective. They get this long to end, or
# as long again as the test has taken.
_SECONDS_TO_END = 10
_SECONDS_TO_EXIT = 20
_POLL_SECONDS = 0.05


class RankReport(NamedTuple):
    """How one execution of a test went on one rank."""

    rank: int
    result: TestResult
    # Its checks, unless its process has ended.
    details: "ChildReport | None" = None
    # The first error that the test raised.
    message: str | None = None
    # False for the early report of a failure, which is sent since the test's teardown may wait for another rank.
    is_final: bool = True


class Ranks:
    """One process's links to the other ranks: rank 0 has one to each, and the others one to rank 0."""

    def __init__(self, job: Job) -> None:
        """Starts the other ranks if this is rank 0. It sets `torchrun`'s variables, so it must precede any import."""
        self.rank, self.count = job.rank, job.ranks
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links = [] if job.link is None else [Connection(job.link)]
        if job.link is not None:
            os.set_inheritable(job.link, False)
        if self.count > 1:
            self._set_variables()
            if not self.rank:
                self._links = [self._start(job, rank) for rank in range(1, self.count)]
        self._port = os.environ.get("MASTER_PORT")

    def _set_variables(self) -> None:
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(self.rank)))
        if not self.rank:
            os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(self.count)))
            os.environ.update(GROUP_RANK="0", GROUP_WORLD_SIZE="1", MASTER_ADDR=_LOOPBACK, MASTER_PORT=_free_port())
            os.environ.update(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_USE_AGENT_STORE="False")
            os.environ.setdefault("OMP_NUM_THREADS", "1")

    def _start(self, job: Job, rank: int) -> Connection:
        ours, theirs = Pipe()
        folder = Path(tempfile.mkdtemp(dir=Path(job.folder).parent))
        own = msgspec.structs.replace(job, rank=rank, link=theirs.fileno(), folder=str(folder))
        (folder / "job").write_bytes(msgspec.json.encode(own))
        # pytest empties its `--basetemp`, so two processes can't share one.
        command = [sys.executable, *sys.orig_argv[1:], f"--tolbot-job={folder / 'job'}", f"--basetemp={folder / 'tmp'}"]
        with theirs:
            self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        return ours

    def order(self, message: object) -> None:
        """Sends a message from rank 0 to the others, with a new port so that no rank can join an earlier group."""
        if self._links:
            port = _free_port()
            self._use_port(port)
            for link in self._links:
                with suppress(ConnectionError):  # `gathering` reports it.
                    link.send((message, port))

    def next_order(self) -> Any:
        """Returns rank 0's next message. The process ends if rank 0 has."""
        try:
            message, port = self._links[0].recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        self._use_port(port)
        return message

    def _use_port(self, port: str) -> None:
        if os.environ.get("MASTER_PORT") == self._port:  # Else the suite has chosen its own.
            os.environ["MASTER_PORT"] = self._port = port

    def report(self, message: object) -> None:
        """Sends a message to rank 0."""
        self._links[0].send(message)

    def gather(self) -> list[Any]:
        """Returns the next message of each other rank, or None for one that has ended."""
        return [_receive(link) for link in self._links]

    @contextmanager
    def gathering(
        self, test: str, has_failed: Callable[[], bool], give_up: Callable[[list[RankReport]], None]
    ) -> Iterator[list[RankReport]]:
        """Yields a list that holds the other ranks' reports once rank 0 has run a test inside this context.

        If the test fails on one rank and doesn't end on another, this calls `give_up` and ends the process.
        """
        reports: list[RankReport] = []
        latest: dict[int, RankReport] = {}
        ended, began = threading.Event(), time.monotonic()

        def watch() -> None:
            pending, deadline = {link: rank for rank, link in enumerate(self._links, 1)}, None
            while pending or not ended.wait(_POLL_SECONDS):
                ready: list[Any] = wait(list(pending), _POLL_SECONDS) if pending else []
                for link in ready:
                    latest[pending[link]] = report = _receive(link) or _crash(pending[link], test)
                    reports[:] = [latest[rank] for rank in sorted(latest)]
                    if report.is_final:
                        del pending[link]
                now = time.monotonic()
                if deadline is None and (has_failed() or any(r.result.outcome == "failed" for r in reports)):
                    deadline = now + max(_SECONDS_TO_END, now - began)
                if deadline and now > deadline and (pending or not ended.is_set()):
                    try:
                        give_up(reports)
                    finally:
                        os._exit(1)

        if not self._processes:
            yield reports
            return
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield reports
        finally:
            ended.set()
        watcher.join()

    def failure_at_exit(self) -> str | None:
        """Waits for the other ranks to exit, and says which of them failed outside any test, if one did."""
        for rank, process in enumerate(self._processes, 1):
            with suppress(subprocess.TimeoutExpired):
                if code := process.wait(_SECONDS_TO_EXIT):
                    return f"exit code {code} on rank {rank}"
        return None


def _receive(link: Connection) -> Any:
    with suppress(EOFError, ConnectionError):
        return link.recv()
    return None


def _crash(rank: int, test: str) -> RankReport:
    failure = Failure(kind="crash", message="The test ended its process.")
    return RankReport(rank, TestResult(id=test, outcome="failed", failure=failure), message=failure.message)


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return str(probe.getsockname()[1])
