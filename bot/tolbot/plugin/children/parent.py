"""Gives a plan to each child process that runs test code, and gathers their reports in the test's process."""

import marshal
import os
import pickle
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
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
from tolbot.plugin.children import continuous
from tolbot.plugin.children.child import Child
from tolbot.plugin.children.plans import ChildPlan, ChildReport
from tolbot.plugin.seeding.seed_offsets import SeedOffsets
from tolbot.plugin.seeding.seeds import Seeder
from tolbot.tensors.internals.monkeypatch import Function, replace

# Tasks reach the workers of a pool or a data loader in no fixed order.
_POOLS = ("multiprocessing.", "concurrent.", "torch.utils.")
# `MultiProcessTestCase` runs each test's method in its ranks.
_TORCH_TEST_PACKAGE = "torch.testing._internal."


class ChildProcesses:
    """Tracks the running test's child processes, by patching `multiprocessing`'s `BaseProcess.start`."""

    def __init__(self, watcher: Watcher, settings: Settings, stack: ExitStack) -> None:
        # Listeners, called in order: to complete a child's plan, and with the reports of a test's children.
        self.on_start: list[Callable[[ChildPlan], None]] = []
        self.on_report: list[Callable[[list[ChildReport]], None]] = []
        # The running test, even if it is not watched, and the file that it was collected from.
        self.test: WatchedTest | None = None
        self.test_file = ""
        # This process's own, under `tolbot run`.
        self.seeder: Seeder | None = None
        self.seed_offsets: SeedOffsets | None = None
        # The context in which each watched child is started.
        self.starting: Callable[[], AbstractContextManager[None]] = nullcontext
        # Under `tolbot run`, a folder that is removed however the run ends.
        self.folder: str | None = None
        self._watcher, self._settings = watcher, settings
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        # The children that share the latest folder. The references are weak, since a process object keeps files open.
        self._started: list[tuple[weakref.ref[BaseProcess], ChildPlan]] = []
        self._reports: list[ChildReport] = []
        # The numbers of those among them whose reports have been read.
        self._read: set[int] = set()
        self._count, self._pid = 0, os.getpid()
        self._workers: list[continuous.Worker] = []
        self._stack = stack
        replace(stack, BaseProcess, "start", self._wrap_start)

    def post_plans(self, test_class: type | None) -> None:
        """Gives a plan for the running test to each worker that its class started for an earlier test."""
        planned = [process() for process, _ in self._started]
        for worker in self._workers:
            is_wanted = test_class and issubclass(test_class, worker.owner) and worker.process not in planned
            if self.test and is_wanted and not _has_ended(worker.process):
                worker.post(self._make_plan(worker.process, self.test))

    def reset_finished_classes(self) -> None:
        """Lets each test class whose workers have all ended run its tests again."""
        alive = {worker.owner for worker in self._workers if not _has_ended(worker.process)}
        for owner in {worker.owner for worker in self._workers} - alive:
            continuous.reset(owner)
        self._workers = [worker for worker in self._workers if worker.owner in alive]

    def gather(self, *, is_last: bool = False) -> None:
        """Passes new reports to the `on_report` listeners. A child that still runs is left for the last call."""
        self._read_reports(even_if_running=is_last)
        reports, self._reports = self._reports, []
        for listener in self.on_report if reports else ():
            listener(reports)

    def end(self) -> None:
        """Gathers the last reports and removes the children's files, at the end of a test."""
        self.gather(is_last=True)
        if self._scratch:
            self._scratch.cleanup()
        self._scratch, self._started, self._read, self._count = None, [], set(), 0

    def _read_reports(self, *, even_if_running: bool = False) -> None:
        """Reads the reports in start order, so that the result doesn't depend on which child ended first."""
        for process, plan in self._started:
            is_final = even_if_running or _has_ended(process()) or not plan.running_file.exists()
            if is_final and plan.number not in self._read:
                self._read.add(plan.number)
                with suppress(FileNotFoundError):
                    self._reports.append(pickle.loads(plan.report_file.read_bytes()))

    def _next_folder(self) -> Path:
        """Returns the folder of the children that are running, or else removes theirs and makes a new one."""
        if not all(_has_ended(process()) for process, _ in self._started):
            return self._started[-1][1].folder
        if self._started and os.getpid() == self._pid:  # A fork inherits this list, with itself in it.
            self._read_reports()
            shutil.rmtree(self._started[-1][1].folder, ignore_errors=True)
            self._started = []
        if not self._scratch:
            self._scratch = tempfile.TemporaryDirectory(prefix="tolbot-", dir=self.folder, ignore_cleanup_errors=True)
        return Path(tempfile.mkdtemp(dir=self._scratch.name))

    def _wrap_start(self, original: Function) -> Function:
        def start(process: BaseProcess) -> None:
            if not hasattr(process, "_target"):  # It has been started before, which `start` refuses.
                original(process)
                return
            owner = continuous.owner_of(process)
            test = self.test if owner else self._watcher.test  # A worker may go on to a test that is watched.
            if not (test and (owner or self._runs_test_code(process))) or self._failure_is_expected():
                original(process)
                return
            plan = self._make_plan(process, test)
            child = Child(plan, self._add_worker(process, owner, plan) if owner else None)
            if owner:
                child.seed_with(self.seeder, self.seed_offsets)
            vars(process).update(run=partial(child.run, process), __reduce_ex__=partial(child.pickled, process))
            try:
                with self.starting():
                    original(process)
            finally:
                del vars(process)["run"], vars(process)["__reduce_ex__"]

        return start

    def _add_worker(self, process: BaseProcess, owner: type, plan: ChildPlan) -> Path:
        """Notes a worker that will outlive the running test. Returns the file for its plans."""
        folder = tempfile.mkdtemp(prefix="tolbot-", dir=self.folder)
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        self._workers.append(continuous.Worker(process, owner, Path(folder, "plan")))
        self._workers[-1].post(plan)
        return self._workers[-1].plan_file

    def _runs_test_code(self, process: Any) -> bool:
        """Returns whether the target, `run` method or an argument is test code. Workers of pools never count."""
        code_kinds = self._watcher.locator.code_kinds
        if "run" in vars(process) or str(getattr(process._target, "__module__", "")).startswith(_POOLS):
            return False
        return any(
            code_kinds.is_test_file(code.co_filename)
            or code_kinds.is_helper(code.co_filename, name)
            or name.startswith(_TORCH_TEST_PACKAGE)
            for code, name in _functions(
                (process._target, type(process).run, *process._args, *process._kwargs.values())
            )
        )

    def _failure_is_expected(self) -> bool:
        """Returns whether the test catches failures around the current call, as with `pytest.raises`."""
        frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_filename == self.test_file)
        return any(map(failure_is_caught, filter(None, map(running_node, frames))))

    def _make_plan(self, process: BaseProcess, test: WatchedTest) -> ChildPlan:
        """Builds the plan for a process that is about to start, and marks it as running."""
        plan = ChildPlan(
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
        if os.getpid() == self._pid:
            plan.running_file.touch()
        else:
            plan.recorder = None  # Only the test's own process reads reports.
        self._started.append((weakref.ref(process), plan))
        self._count += 1
        return plan


def _functions(values: tuple[Any, ...]) -> Iterator[tuple[CodeType, str]]:
    """Yields the code and the module name of each value that is a function or a partial of one."""
    for value in values:
        function = value.func if isinstance(value, partial) else value
        if callable(function) and isinstance(code := getattr(function, "__code__", None), CodeType):
            yield code, str(function.__module__)


def _has_ended(process: Any) -> bool:
    """Returns whether the test has seen the process end. Asking the operating system would be a race."""
    if process is None or process._closed or process is current_process():
        return True
    return process._popen is not None and process._popen.returncode is not None  # Another thread may be starting it.
