"""In the test's process: gives each child that runs test code a plan, and gathers the reports."""

import marshal
import os
import pickle
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess, current_process
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

from tolbot.capture.sites.result_use import failure_is_caught
from tolbot.capture.sites.syntax import running_node
from tolbot.capture.watcher import WatchedTest, Watcher
from tolbot.model.setting_values import Settings
from tolbot.plugin.children.child import Child
from tolbot.plugin.children.plans import ChildReport, Plan
from tolbot.tensors.internals.monkeypatch import Function, replace

# Tasks reach the workers of a pool or a data loader in no fixed order.
_POOLS = ("multiprocessing.", "concurrent.", "torch.utils.")
# `MultiProcessTestCase` runs each test's method in its ranks.
_TORCHS_TESTS = "torch.testing._internal."


class Children:
    def __init__(self, watcher: Watcher, settings: Settings, stack: ExitStack) -> None:
        # Called in order to complete a child's plan, and with the reports of a test's children.
        self.on_start: list[Callable[[Plan], None]] = []
        self.on_report: list[Callable[[list[ChildReport]], None]] = []
        self.test_file = ""
        # Under `tolbot run`, a folder that goes when the run ends, however it does.
        self.folder: str | None = None
        self._watcher, self._settings = watcher, settings
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        # Those whose reports are yet to be read. A process keeps files open for as long as anything refers to it.
        self._started: list[tuple[weakref.ref[BaseProcess], Plan]] = []
        self._reports: list[ChildReport] = []
        self._count, self._gathered, self._pid = 0, 0, os.getpid()
        replace(stack, BaseProcess, "start", self._starting)

    def gather(self) -> None:
        self._read_reports()
        reports, self._reports = self._reports, []
        for listener in self.on_report if reports else ():
            listener(reports)

    def end(self) -> None:
        self.gather()
        if self._scratch:
            self._scratch.cleanup()
        self._scratch, self._started, self._gathered, self._count = None, [], 0, 0

    def _read_reports(self) -> None:
        """In the order of their starts, so that the result doesn't depend on which ended first."""
        for _, plan in self._started[self._gathered :]:
            with suppress(FileNotFoundError):
                self._reports.append(pickle.loads(plan.report_file.read_bytes()))
        self._gathered = len(self._started)

    def _next_folder(self) -> Path:
        """Returns the folder of the children that are running, or else removes theirs and makes a new one."""
        if not all(_has_ended(process()) for process, _ in self._started):
            return self._started[-1][1].folder
        if self._started and os.getpid() == self._pid:  # A fork inherits this list, with itself in it.
            self._read_reports()
            shutil.rmtree(self._started[-1][1].folder, ignore_errors=True)
            self._started, self._gathered = [], 0
        if not self._scratch:
            self._scratch = tempfile.TemporaryDirectory(prefix="tolbot-", dir=self.folder, ignore_cleanup_errors=True)
        return Path(tempfile.mkdtemp(dir=self._scratch.name))

    def _starting(self, original: Function) -> Function:
        def start(process: BaseProcess) -> None:
            test = self._watcher.test
            if not (test and self._runs_test_code(process)) or self._may_fail():
                original(process)
                return
            child = Child(self._plan(process, test))
            vars(process).update(run=partial(child.run, process), __reduce_ex__=partial(child.pickled, process))
            try:
                original(process)
            finally:
                del vars(process)["run"], vars(process)["__reduce_ex__"]

        return start

    def _runs_test_code(self, process: Any) -> bool:
        origins = self._watcher.locator.code_kinds
        if "run" in vars(process) or str(getattr(process._target, "__module__", "")).startswith(_POOLS):
            return False
        return any(
            origins.is_test_file(code.co_filename)
            or origins.is_helper(code.co_filename, name)
            or name.startswith(_TORCHS_TESTS)
            for code, name in _functions(
                (process._target, type(process).run, *process._args, *process._kwargs.values())
            )
        )

    def _may_fail(self) -> bool:
        frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_filename == self.test_file)
        return any(map(failure_is_caught, filter(None, map(running_node, frames))))

    def _plan(self, process: BaseProcess, test: WatchedTest) -> Plan:
        plan = Plan(
            folder=self._next_folder(),
            number=self._count,
            root=self._watcher.locator.code_kinds.root,
            settings=self._settings,
            device=self._watcher.device.name,
            test=test.id,
            code=marshal.dumps(test.code),
            file=self.test_file,
            parameters=test.parameters,
            expects_failure=test.expects_failure,
            entries=self._watcher.tolerances.for_test(test.id),
            overrides=dict(test.overrides),
            names=test.names.known,
        )
        for listener in self.on_start:
            listener(plan)
        plan.running_file.touch()
        self._started.append((weakref.ref(process), plan))
        self._count += 1
        return plan


def _functions(things: tuple[Any, ...]) -> Iterator[tuple[CodeType, str]]:
    for thing in things:
        function = thing.func if isinstance(thing, partial) else thing
        if callable(function) and isinstance(code := getattr(function, "__code__", None), CodeType):
            yield code, str(function.__module__)


def _has_ended(process: Any) -> bool:
    """Whether the test has seen it end. Asking the system would make that a race."""
    if process is None or process._closed or process is current_process():
        return True
    return process._popen is not None and process._popen.returncode is not None  # Another thread may be starting it.
