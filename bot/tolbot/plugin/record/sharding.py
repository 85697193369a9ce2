"""Selects the tests of this process, and reports what pytest collected and what was left out."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from pathlib import Path

import pytest

from tolbot.model.collection import SuiteCollection
from tolbot.model.node_id import NodeId
from tolbot.protocol.job import Job
from tolbot.protocol.journal import Collected, JournalWriter, Renamed


def shard_of(test: str, shards: int) -> int:
    """Returns a test's shard, counted from 1. It is a hash, so a test stays in its shard when others are added."""
    return zlib.crc32(test.encode(errors="replace")) % shards + 1


def ignore_last_run(config: pytest.Config, args: Iterable[str]) -> None:
    """Turns off `--lf` and `--sw` unless `args` ask for them, so that results don't depend on pytest's cache."""
    if not any(arg in ("--lf", "--last-failed") for arg in args):
        config.option.lf = False
    if not any(arg.startswith(("--sw", "--stepwise")) for arg in args):
        config.option.stepwise = config.option.stepwise_skip = config.option.stepwise_reset = False


class SelectionPlugin:
    """Deselects the tests of other shards or, after a restart, those that have already run."""

    def __init__(
        self, job: Job, journal: JournalWriter, support_files: Callable[[pytest.Session, set[Path]], list[str]]
    ) -> None:
        self._job, self._journal, self._support_files = job, journal, support_files
        # Each test that was collected, with its position among the parameters of its function.
        self._positions: dict[pytest.Item, int] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Notes a file's tests before `--lf` or an id on the command line drops some, which no other hook sees."""
        report = yield
        seen: Counter[str] = Counter()
        for item in report.result:
            if isinstance(item, pytest.Item):
                function = NodeId(item.nodeid).function
                self._positions[item] = seen[function]
                seen[function] += 1
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        yield
        wanted = self._job.remaining
        if wanted is None:
            index, count = self._job.shard
            wanted = {i.nodeid: self._positions.get(i, 0) for i in items if shard_of(i.nodeid, count) == index}
            self._journal.write(Collected(wanted, self._describe(session, items)))
        else:
            renamed = self._renamed(items, wanted)
            self._journal.write(Renamed(renamed))
            wanted = wanted | dict.fromkeys(renamed, 0)
        self._positions.clear()
        if others := [item for item in items if item.nodeid not in wanted]:
            session.config.hook.pytest_deselected(items=others)
            items[:] = [item for item in items if item.nodeid in wanted]

    def _renamed(self, items: list[pytest.Item], remaining: dict[str, int]) -> dict[str, str]:
        """Maps the new id to the old one for each test whose id changed in a restart.

        An id that contains a memory address changes, but the test's position within its function does not.
        """
        present = {item.nodeid for item in items}
        gone = {(NodeId(test).function, position): test for test, position in remaining.items() if test not in present}
        positions = {
            i.nodeid: (NodeId(i.nodeid).function, self._positions.get(i, 0)) for i in items if i.nodeid not in remaining
        }
        return {test: gone[position] for test, position in positions.items() if position in gone}

    def _describe(self, session: pytest.Session, items: list[pytest.Item]) -> SuiteCollection:
        """Summarises the collection: counts, hashes of the ids and the test files, and what was left out."""
        selected = {item.nodeid for item in items}
        left_out = {item.nodeid for item in self._positions} - selected
        files = {NodeId(item.nodeid).file: item.path for item in items}
        names = Counter(NodeId(t).function if (file := NodeId(t).file) in files else file for t in left_out)
        code = hashlib.sha256()
        for name in sorted(files):
            # A plugin's tests need not be in a file.
            with suppress(OSError), files[name].open("rb") as source:
                code.update(hashlib.file_digest(source, "sha256").digest())
        return SuiteCollection(
            collected=len(selected) + len(left_out),
            selected=len(selected),
            ids=hashlib.sha256("\0".join(sorted(selected)).encode(errors="replace")).hexdigest()[:16],
            code=code.hexdigest()[:16],
            left_out=dict(sorted(names.items())),
            filters=_filters(session.config),
            support=self._support_files(session, {item.path for item in (*items, *self._positions)}),
        )


def _filters(config: pytest.Config) -> list[str]:
    """Returns the arguments and options that restrict which tests pytest selects."""
    option = config.option
    found = list(config.args) if config.args_source is config.ArgsSource.ARGS else []
    found += [f"{flag}={value}" for flag, value in (("-k", option.keyword), ("-m", option.markexpr)) if value]
    lists = (("--deselect", option.deselect), ("--ignore", option.ignore), ("--ignore-glob", option.ignore_glob))
    found += [f"{flag}={value}" for flag, values in lists for value in values or ()]
    return found + [flag for flag, on in (("--lf", option.lf), ("--sw", option.stepwise)) if on]
