"""In the test's process: gives each child that runs test code a plan, and gathers the reports."""

import marshal
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

from tolbot.capture.sites.roles import failure_is_caught
from tolbot.capture.sites.syntax import running_node
from tolbot.capture.watcher import WatchedTest, Watcher
from tolbot.model.setting_values import Settings
from tolbot.plugin.children.inside import Child
from tolbot.plugin.children.plans import Plan, Report
from tolbot.tensors.internals.patching import Function, replace

# Tasks reach the workers of a pool or a data loader in no fixed order.
_POOLS = ("multiprocessing.", "concurrent.", "torch.utils.")
# `MultiProcessTestCase` runs each test's method in its ranks.
_TORCHS_TESTS = "torch.testing._internal."


class Children:
    def __init__(self, watcher: Watcher, settings: Settings, stack: ExitStack) -> None:
        # Called in order to complete a child's plan, and with its report.
        self.on_start: list[Callable[[Plan], None]] = []
        self.on_report: list[Callable[[Report], None]] = []
        self.test_file = ""
        self._watcher, self._settings = watcher, settings
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._started: list[tuple[BaseProcess, Plan]] = []
        self._gathered = 0
        replace(stack, BaseProcess, "start", self._starting)

    def gather(self) -> None:
        """In the order of their starts, so that the result doesn't depend on which ended first."""
        for _, plan in self._started[self._gathered :]:
            with suppress(FileNotFoundError):
                report = pickle.loads(plan.report_file.read_bytes())
                for listener in self.on_report:
                    listener(report)
        self._gathered = len(self._started)

    def end(self) -> None:
        self.gather()
        if self._scratch:
            self._scratch.cleanup()
        self._scratch, self._started, self._gathered = None, [], 0

    def _starting(self, original: Function) -> Function:
        def start(process: BaseProcess) -> None:
            test = self._watcher.test
            if test and self._runs_test_code(process) and not self._may_fail():
                child = Child(self._plan(process, test))
                # It comes first, so that a spawned process is set up before it imports the test's module.
                process.__dict__ = {"_tolbot": child, **vars(process), "run": partial(child.run, process)}
            original(process)

        return start

    def _runs_test_code(self, process: Any) -> bool:
        origins = self._watcher.locator.origins
        if str(getattr(process._target, "__module__", "")).startswith(_POOLS):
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
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="tolbot-", ignore_cleanup_errors=True)
        running = [plan.folder for other, plan in self._started if not _has_ended(other)]
        plan = Plan(
            folder=running[-1] if running else Path(tempfile.mkdtemp(dir=self._scratch.name)),
            number=len(self._started),
            root=self._watcher.locator.origins.root,
            settings=self._settings,
            device=self._watcher.device.name,
            test=test.id,
            code=marshal.dumps(test.code),
            file=self.test_file,
            parameters=test.parameters,
            expects_failure=test.expects_failure,
            entries=self._watcher.tolerances.for_test(test.id),
            overrides=dict(test.overrides),
        )
        for listener in self.on_start:
            listener(plan)
        plan.running_file.touch()
        self._started.append((process, plan))
        return plan


def _functions(things: tuple[Any, ...]) -> Iterator[tuple[CodeType, str]]:
    for thing in things:
        function = thing.func if isinstance(thing, partial) else thing
        if callable(function) and isinstance(code := getattr(function, "__code__", None), CodeType):
            yield code, str(function.__module__)


def _has_ended(process: Any) -> bool:
    """Whether the test has seen it end. Asking the system would make that a race."""
    return process._popen is None or process._popen.returncode is not None
