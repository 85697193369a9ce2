"""Picks the tests of this process, and states what pytest collected and what was left out."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import suppress

import pytest

from tolbot.model.collection import SuiteCollection
from tolbot.model.node_id import NodeId
from tolbot.protocol.job import Job
from tolbot.protocol.journal import Collected, JournalWriter, Renamed


def shard_of(test: str, shards: int) -> int:
    """By hash, so that a test stays in its shard when others are added."""
    return zlib.crc32(test.encode(errors="replace")) % shards + 1


def ignore_last_run(config: pytest.Config, args: Iterable[str]) -> None:
    """A verdict must not hang on pytest's cache, unless the command itself asks for that."""
    if not any(arg in ("--lf", "--last-failed") for arg in args):
        config.option.lf = False
    if not any(arg.startswith(("--sw", "--stepwise")) for arg in args):
        config.option.stepwise = config.option.stepwise_skip = config.option.stepwise_reset = False


class SelectionPlugin:
    def __init__(self, job: Job, journal: JournalWriter) -> None:
        self._job, self._journal = job, journal
        # Each test that was collected, with its place among the parameters of its function.
        self._places: dict[pytest.Item, int] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Sees a file's tests before `--lf` or an id on the command line drops some, which no other hook is told."""
        report = yield
        seen: Counter[str] = Counter()
        for item in report.result:
            if isinstance(item, pytest.Item):
                function = NodeId(item.nodeid).function
                self._places[item] = seen[function]
                seen[function] += 1
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
        yield
        wanted = self._job.remaining
        if wanted is None:
            index, count = self._job.shard
            wanted = {i.nodeid: self._places.get(i, 0) for i in items if shard_of(i.nodeid, count) == index}
            self._journal.write(Collected(wanted, self._describe(config, items)))
        else:
            renamed = self._renamed(items, wanted)
            self._journal.write(Renamed(renamed))
            wanted = wanted | dict.fromkeys(renamed, 0)
        self._places.clear()
        if others := [item for item in items if item.nodeid not in wanted]:
            config.hook.pytest_deselected(items=others)
            items[:] = [item for item in items if item.nodeid in wanted]

    def _renamed(self, items: list[pytest.Item], remaining: dict[str, int]) -> dict[str, str]:
        """An id that holds an address is another one after a restart. The test's place in its function is not."""
        present = {item.nodeid for item in items}
        gone = {(NodeId(test).function, place): test for test, place in remaining.items() if test not in present}
        places = {
            i.nodeid: (NodeId(i.nodeid).function, self._places.get(i, 0)) for i in items if i.nodeid not in remaining
        }
        return {test: gone[place] for test, place in places.items() if place in gone}

    def _describe(self, config: pytest.Config, items: list[pytest.Item]) -> SuiteCollection:
        selected = {item.nodeid for item in items}
        left_out = {item.nodeid for item in self._places} - selected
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
            filters=_filters(config),
        )


def _filters(config: pytest.Config) -> list[str]:
    option = config.option
    found = list(config.args) if config.args_source is config.ArgsSource.ARGS else []
    found += [f"{flag}={value}" for flag, value in (("-k", option.keyword), ("-m", option.markexpr)) if value]
    lists = (("--deselect", option.deselect), ("--ignore", option.ignore), ("--ignore-glob", option.ignore_glob))
    found += [f"{flag}={value}" for flag, values in lists for value in values or ()]
    return found + [flag for flag, on in (("--lf", option.lf), ("--sw", option.stepwise)) if on]
