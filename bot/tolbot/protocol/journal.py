"""Events from pytest's processes to the supervisor. Each appends to a file of its own, so a crash loses none."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from tolbot.model.collection import SuiteCollection
from tolbot.model.results import Machine, TestResult


class Started(Struct, tag=True):
    root: str
    machine: Machine


class Collected(Struct, tag=True):
    # This shard's, each with its place among its function's parameters.
    tests: dict[str, int]
    collection: SuiteCollection


class Renamed(Struct, tag=True):
    """After a restart: for each test whose id has changed, the id that it had."""

    tests: dict[str, str]


class Began(Struct, tag=True):
    test: str
    pid: int


class Ended(Struct, tag=True):
    result: TestResult
    used_device: bool = False


class WorkerDied(Struct, tag=True):
    test: str


class Refused(Struct, tag=True):
    message: str
    exit_code: int


class Finished(Struct, tag=True):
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

    def news(self) -> Iterator[Event]:
        for path in self._folder.glob("*.journal"):
            with path.open("rb") as file:
                start = file.seek(self._positions.get(path, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._positions[path] = start + len(whole) + len(newline)
            yield from _decoder.decode_lines(whole)
