"""Events from pytest's processes to the supervisor. Each process appends to its own file, so a crash loses none."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from tolbot.model.collection import SuiteCollection
from tolbot.model.results import Machine, TestResult


class Started(Struct, tag=True):
    """The session has started, in this root folder and on this machine."""

    root: str
    machine: Machine


class Collected(Struct, tag=True):
    """Collection has ended."""

    # This shard's tests, each with its position among its function's parameters.
    tests: dict[str, int]
    collection: SuiteCollection


class Renamed(Struct, tag=True):
    """Some test ids changed in a restart. `tests` maps each new id to the original one."""

    tests: dict[str, str]


class Began(Struct, tag=True):
    """A test has begun, in this process."""

    test: str
    pid: int


class Ended(Struct, tag=True):
    """A test has ended, or a file failed or was skipped in collection."""

    result: TestResult
    used_device: bool = False
    # The process exits without running the other tests, since a rank is still waiting in this one.
    ends_process: bool = False


class WorkerDied(Struct, tag=True):
    """A pytest-xdist worker died while it ran this test."""

    test: str


class Refused(Struct, tag=True):
    """The plugin refused to run, with this message for the user."""

    message: str
    exit_code: int


class Finished(Struct, tag=True):
    """The session has ended, with this pytest exit status."""

    status: int


class Broke(Struct, tag=True):
    """pytest failed outside any test, as in a hook at the end of the session."""

    message: str
    in_collection: bool = False


Event = Started | Collected | Renamed | Began | Ended | WorkerDied | Refused | Finished | Broke
_decoder = msgspec.json.Decoder(Event)


class JournalWriter:
    def __init__(self, folder: str) -> None:
        self._file = os.open(Path(folder, f"{os.getpid()}.journal"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        # Tests patch `os.write` and fake the file system.
        self._write = os.write

    def write(self, event: Event) -> None:
        data = msgspec.json.encode(event) + b"\n"
        while data:
            data = data[self._write(self._file, data) :]


class JournalReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._positions: dict[Path, int] = {}

    def new_events(self) -> Iterator[Event]:
        """Yields the events written since the last call. A half-written line waits for the next call."""
        for path in self._folder.glob("*.journal"):
            with path.open("rb") as file:
                start = file.seek(self._positions.get(path, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._positions[path] = start + len(whole) + len(newline)
            yield from _decoder.decode_lines(whole)
