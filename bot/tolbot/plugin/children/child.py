"""Watches the checks of a child process as the test's own process would, and reports them to it."""

import marshal
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import takewhile
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tolbot.capture import current, hooks
from tolbot.capture.required_tolerances import RequiredTolerances
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.locate import Locator
from tolbot.capture.watcher import Outcome, WatchedTest, Watcher
from tolbot.devices.flags import allow_nondeterministic_algorithms
from tolbot.devices.select import select_device
from tolbot.model import files
from tolbot.model.checks import CheckKey
from tolbot.model.entries import Entry
from tolbot.model.errors import TolbotError
from tolbot.model.tolerances import Tolerances
from tolbot.plugin.children import continuous
from tolbot.plugin.children.plans import ChildPlan, ChildReport
from tolbot.plugin.seeding.seed_offsets import SeedOffsets
from tolbot.plugin.seeding.seeds import Seeder
from tolbot.protocol.trials import continues_on_failure

# One rank's failure ends the others, so the failing rank waits this long for their reports.
_SECONDS_FOR_OTHER_RANKS = 3.0
# A seed that torch picks for itself has 64 random bits. One that a suite sets is below this.
_SEED_LIMIT = 2**32


def _stop_recording() -> None:
    """Lets a failing check raise in a new fork, since nothing reports it. A `Child` begins a test of its own."""
    if current.watcher and (test := current.watcher.test):
        test.listeners, test.continue_on_failure = [], False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_recording)


class Child:
    """The part of tolbot that runs in a child process.

    A forked process inherits the hooks. A spawned one installs its own when it unpickles this object.
    """

    def __init__(self, plan: ChildPlan, plan_file: Path | None = None) -> None:
        """Takes the plan for the running test. A worker that outlives it finds each test's plan in `plan_file`."""
        self._plan, self._plan_file = plan, plan_file
        self._is_spawned = self._is_preloaded = False
        self._seeder: Seeder | None = None
        self._seed_offsets: SeedOffsets | None = None

    def seed_with(self, seeder: Seeder | None, seed_offsets: SeedOffsets | None) -> None:
        """Lets a worker that is forked seed each test with its copies of these. A spawned one makes its own."""
        self._seeder, self._seed_offsets = seeder, seed_offsets

    @property
    def _input_index(self) -> int:
        return self._plan.request.input_index if self._plan.request else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_child, (self._plan, self._plan_file)

    def pickled(self, process: BaseProcess, protocol: int) -> tuple[Any, ...]:
        """Replaces the process's `__reduce_ex__`, so that this object is unpickled before the process is.

        The hooks must be installed first, since unpickling the process's class or target imports the test's module.
        """
        reduced: Any = type(process).__reduce_ex__(process, protocol)
        make, args, *rest = reduced
        return _unpickle_process, (self, make, args), *rest

    def install(self) -> None:
        """Sets up the device, the seeds and the hooks in a spawned process."""
        plan, job, self._is_spawned = self._plan, self._plan.job, True
        self._seed_offsets = SeedOffsets(job.input_index) if job and job.serves_replays else None
        device, code_kinds = select_device(plan.device), CodeKinds(plan.root, plan.settings.helpers)
        code_kinds.add_test_file(plan.file)
        if job:
            self._is_preloaded = _has_a_forkservers_torch()
            own_state = torch.get_rng_state() if self._is_preloaded and torch.initial_seed() < _SEED_LIMIT else None
            self._seeder = Seeder(job.seed, job)
            self._seeder.device = device
            device.configure(job.mode)
            if not plan.settings.deterministic_algorithms:
                allow_nondeterministic_algorithms()
            # Seed before the project is imported, so that a seed which it sets at import still holds.
            self._reseed()
            if own_state is not None:
                torch.set_rng_state(own_state)
        watcher = Watcher(Tolerances(), Locator(code_kinds), device)
        hooks.install(
            watcher, plan.settings.comparators, recording=bool(job), replaying=bool(job and job.serves_replays)
        )

    def run(self, process: BaseProcess) -> None:
        """Runs the process's own `run` method with its checks watched."""
        __tracebackhide__ = True
        if self._plan_file:
            self._watch_each_test(continuous.owner_of(process), self._plan_file)
        with nullcontext() if self._plan_file else self._watching():
            type(process).run(process)

    def _watch_each_test(self, owner: Any, plan_file: Path) -> None:
        """Makes a worker of this test class follow a new plan for each test."""
        original = getattr(owner, continuous.RUN_TEST)

        def run_test(*args: Any, **kwargs: Any) -> None:
            assert current.watcher
            self._plan = pickle.loads(plan_file.read_bytes())
            self._reseed()
            try:
                with self._watching():
                    original(*args, **kwargs)
            finally:
                current.watcher.end()

        setattr(owner, continuous.RUN_TEST, staticmethod(run_test))

    def _reseed(self) -> None:
        if self._seeder:
            self._seeder.input_index = self._input_index
            which = "each child" if self._is_preloaded else f"child {self._plan.number}"
            self._seeder.reseed(f"{which} of {self._plan.test}")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Watches the checks that are made inside this context as those of the plan's test."""
        plan, watcher = self._plan, current.watcher
        assert watcher
        self._seed()
        test = WatchedTest(plan.test, marshal.loads(plan.code), plan.expects_failure, overrides=plan.overrides)
        test.parameters = plan.parameters
        test.names.known += plan.names
        watcher.tolerances = _ExpiringTolerances(plan)
        with ExitStack() as stack:
            if plan.recorder:
                self._record(test, watcher, stack)
            watcher.begin(test)
            yield

    def _seed(self) -> None:
        """Applies the input index to the seed offsets, and seeds Python's `random` in a forked process.

        A fork keeps its parent's other generators, as under plain pytest. Only Python's would get an arbitrary seed.
        """
        plan = self._plan
        if self._seed_offsets:
            self._seed_offsets.input_index = self._input_index
        if plan.job and (self._is_preloaded or not self._seeder):
            random.seed(f"{plan.job.seed} {self._input_index} child {plan.number} of {plan.test}")

    def _record(self, test: WatchedTest, watcher: Watcher, stack: ExitStack) -> None:
        """Records the checks, and writes the report when `stack` closes or just before a check fails."""
        plan, recorder, required = self._plan, self._plan.recorder, RequiredTolerances()
        assert recorder
        report = ChildReport([], recorder.operand_hashes, test.metrics, required=required.by_check)
        report.seconds_to_start = time.monotonic() - plan.made_at
        test.continue_on_failure = continues_on_failure(plan.request)
        failed: set[CheckKey] = set()

        def write(*, is_final: bool = True) -> None:
            report.checks, report.places = list(recorder.checks.values()), test.names.places()
            with suppress(OSError, TolbotError):  # The test may have ended.
                files.write_atomically(plan.report_file, pickle.dumps(report))
                if is_final:
                    plan.running_file.unlink(missing_ok=True)

        def before_a_failure(outcome: Outcome) -> None:
            if outcome.passed or outcome.site.discarded or outcome.key in failed:
                return
            failed.add(outcome.key)
            if test.continue_on_failure:
                write(is_final=False)  # The test may kill this process, which no longer ends by itself here.
            elif not plan.report_file.exists():
                write()
                deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
                while any(plan.folder.glob("*.running")) and time.monotonic() < deadline:
                    time.sleep(0.01)

        stack.callback(write)
        test.listeners += [recorder, required] if plan.request else [recorder]
        if plan.shadowed:
            self._shadow(test, watcher, report, stack)
        test.listeners.append(before_a_failure)

    def _shadow(self, test: WatchedTest, watcher: Watcher, report: ChildReport, stack: ExitStack) -> None:
        """Records this process's operators on a tape of its own, and diagnoses the requested checks."""
        from tolbot.shadow.inspector import Inspector
        from tolbot.shadow.tape.recorder import TapeRecorder
        from tolbot.shadow.tape.storages import note_existing_tensors

        plan, request = self._plan, self._plan.request
        assert request
        stack.enter_context(_disable_current_modes())  # A fork inherits its parent's tape.
        note_existing_tensors()
        recording = TapeRecorder(watcher.device, plan.settings.diagnose_memory * 2**20, ranks=plan.folder)
        inspector = Inspector(recording, watcher.locator.code_kinds, request.shadow, request.seconds, {})
        report.verdicts = inspector.verdicts

        @contextmanager
        def in_one_thread() -> Iterator[None]:
            """Limits a forked process to one thread, since OpenMP's threads don't survive a fork."""
            threads = torch.get_num_threads()
            torch.set_num_threads(threads if self._is_spawned else 1)
            yield
            torch.set_num_threads(threads)

        test.listeners.append(in_one_thread()(inspector))
        stack.enter_context(recording.running())
        stack.callback(in_one_thread()(inspector.finish), request.tries_edits)


class _ExpiringTolerances(Tolerances):
    """Entries that expire when their test ends, since a worker process may live on into the next test."""

    def __init__(self, plan: ChildPlan) -> None:
        super().__init__(plan.entries)
        self._folder = plan.folder

    def for_test(self, test: str) -> list[Entry]:
        return super().for_test(test) if self.entries and self._folder.exists() else []


def _has_a_forkservers_torch() -> bool:
    """Returns whether a `forkserver` imported torch before it forked this process, so that its children draw alike."""
    return {"multiprocessing.forkserver", "torch"} <= set(takewhile("tolbot".__ne__, list(sys.modules)))


def _unpickle_process(child: Child, make: Callable[..., BaseProcess], args: tuple[Any, ...]) -> BaseProcess:
    """Rebuilds the process. `child` is an argument only so that it is unpickled first."""
    return make(*args)


def _unpickle_child(plan: ChildPlan, plan_file: Path | None) -> Any:
    child = Child(plan, plan_file)
    child.install()
    return child
