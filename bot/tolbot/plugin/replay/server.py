"""The pytest plugin of a replay process: collects the failing tests, then runs them on request."""

import os
import shutil
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import pytest
from _pytest.runner import runtestprotocol
from msgspec.structs import replace

from tolbot.capture.recorder import Recorder, operand_tensors
from tolbot.capture.required_tolerances import RequiredTolerances
from tolbot.capture.watcher import Outcome, WatchedTest
from tolbot.compiler.ascend_kernels import uses_ascend_backend
from tolbot.compiler.search import FallbackSearch, InductorRuns
from tolbot.model.causes import Cause
from tolbot.model.checks import CheckKey
from tolbot.model.node_id import NodeId
from tolbot.model.reasons import Reason
from tolbot.plugin.children import continuous
from tolbot.plugin.children.fork_server import ForkServers
from tolbot.plugin.children.plans import ChildPlan, ChildReport
from tolbot.plugin.lifecycle import WatchPlugin
from tolbot.plugin.record.observation import Observation, ObserverPlugin
from tolbot.plugin.record.ranks import RankReport, Ranks
from tolbot.plugin.replay.equalities import FailingEqualities
from tolbot.plugin.replay.fixture_cache import FixtureCache, sharing_key
from tolbot.plugin.replay.programs import notice_programs
from tolbot.plugin.replay.temp_files import TempFiles
from tolbot.plugin.seeding.seed_offsets import SeedOffsets
from tolbot.plugin.seeding.seeds import Seeder
from tolbot.protocol.autotune import may_be_retuned
from tolbot.protocol.job import Job
from tolbot.protocol.journal import Broke, JournalWriter
from tolbot.protocol.replays import Entered, Release, Replay, ReplayRequest
from tolbot.protocol.steps import StepsAnswer, StepsRequest
from tolbot.protocol.trials import TrialRequest, continues_on_failure, measures
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.inspector import Inspector, Operands
from tolbot.shadow.origins.search import OriginSearch
from tolbot.shadow.steps.collector import StepCollector, imported_files
from tolbot.shadow.steps.statements import StatementTracer
from tolbot.shadow.tape.recorder import BORROWED_DATA_CHANGED, TapeRecorder
from tolbot.shadow.tape.storages import note_existing_tensors
from tolbot.tensors.internals.modes import unobserved

Listener = Callable[[Outcome], None]


class ReplayPlugin:
    """Replaces pytest's test loop with one that answers the replay requests of `tolbot run`."""

    _request: ReplayRequest
    _listeners: list[Listener]
    _channel: Connection
    observer: ObserverPlugin

    def __init__(self, job: Job, ranks: Ranks, journal: JournalWriter) -> None:
        """Patches the seeding functions, so it must run before any of the project's code is imported."""
        self.job, self._ranks, self._journal = job, ranks, journal
        self._seed_offsets, self._inductor = SeedOffsets(job.input_index), InductorRuns()
        self._scanned = False
        self._reports: list[ChildReport] = []
        self._recording: TapeRecorder | None = None
        # While the ranks of `--ranks` are taped: the folder through which they exchange their tapes.
        self._tapes: Path | None = None
        # Whether a fixture that is still cached may hold the results of a process that it started.
        self._started_a_process = False

    def attach(self, watch: WatchPlugin, seeder: Seeder) -> FixtureCache:
        """Attaches to the watcher and the seeder. Returns the fixture cache, which must be registered as a plugin."""
        self.watcher, self.settings, self.seeder = watch.watcher, watch.settings, seeder
        self.observer = ObserverPlugin(watch, self._ranks, self._recorder)
        self._temp_files = TempFiles(self.watcher.locator.code_kinds, self.job.folder)
        self._fixtures = FixtureCache(
            self._seed_offsets, self._temp_files, self.watcher.device.name, self._count_taped_ops
        )
        watch.on_test.append(self._begin)
        self._children, watch.children.starting = watch.children, ForkServers(self.watcher.device.name).serving
        watch.children.seed_offsets = self._seed_offsets
        notice_programs(ExitStack(), self.watcher.locator.code_kinds, self._note_process)
        watch.children.on_start.append(self._complete_plan)
        watch.children.on_report.append(lambda reports: self._reports.extend(reports))
        return self._fixtures

    def _complete_plan(self, plan: ChildPlan) -> None:
        plan.request, plan.shadowed = self._request, self._recording is not None and bool(self._request.shadow)
        self._note_process()

    def _note_process(self) -> None:
        self._started_a_process = True
        if self._recording:
            self._recording.has_children = True

    def _count_taped_ops(self) -> int:
        return len(self._recording.storages.ops) if self._recording else 0

    def _recorder(self, test: str) -> Recorder:
        return Recorder(
            hash_all=measures(self._request),
            pictures=self._request.pictures,
            extra_tolerances=self.job.base_tolerances.get(test, ()),
        )

    def _begin(self, test: WatchedTest) -> None:
        test.overrides, test.continue_on_failure = self._request.overrides, continues_on_failure(self._request)
        test.listeners += self._listeners
        test.names.known += self._request.names

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        """Collects only the files of the wanted tests, where their ids name files."""
        paths = dict.fromkeys(session.config.rootpath / NodeId(test).file for test in self.job.only)
        if all(path.is_file() for path in paths):
            session.config.args = [str(path) for path in paths]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Sends each wanted test's sharing key, then answers requests until the channel closes, and exits."""
        assert self.job.channel is not None
        items = {item.nodeid: item for item in session.items}
        if self._ranks.rank:
            self._follow(session, items)
        self._ranks.gather()
        channel = self._channel = Connection(self.job.channel)
        channel.send({test: sharing_key(items[test]) for test in self.job.only if test in items})
        with suppress(EOFError, ConnectionError):
            while True:
                request: ReplayRequest | Release = channel.recv()
                if isinstance(request, Release):
                    self._ranks.order(request)
                    self._fixtures.release(session)
                    self._fixtures.teardown_failures.update(*filter(None, self._ranks.gather()))
                    channel.send(self._fixtures.teardown_failures)
                else:
                    item = items.get(request.test)
                    channel.send(item and self._release_device(self._answer(item, request)))
        # Ending the session would let other plugins write their reports over those of the real run.
        sys.stdout.flush()
        os._exit(0)

    def _follow(self, session: pytest.Session, items: dict[str, pytest.Item]) -> NoReturn:
        """Makes each replay that rank 0 makes, and reports to it."""
        self._ranks.report(None)
        while True:
            if isinstance(order := self._ranks.next_order(), Release):
                self._fixtures.release(session)
                self._ranks.report(self._fixtures.teardown_failures)
                continue
            request, self._tapes = order
            item = items[request.test]
            replay = self._record(item, request, {}, borrows=False) if self._tapes else self._replay(item, request)
            report = self.observer.rank_report(self._release_device(replay).result)
            assert report.details
            report.details.required, report.details.verdicts = replay.required, replay.verdicts
            self._ranks.report(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if not self._ranks.rank:
            self._channel.send(Entered())

    def _give_up(self, reports: list[RankReport]) -> None:
        """Reports a replay that failed on one rank and doesn't end on another."""
        self.observer.current.merge_ranks(reports)
        error = " ".join(str(self.observer.current.message).split())[:300]
        self._journal.write(Broke(f"a rank that was left waiting by another's error: {error}"))

    def _release_device(self, replay: Replay) -> Replay:
        """Notes in `replay` whether the device still works, and frees its cached memory if so.

        Replay processes take turns on the device, and each may need all of its memory.
        """
        replay.device_lost |= self.watcher.device.failure() is not None
        if not replay.device_lost:
            self.watcher.device.release_memory()
        return replay

    def _answer(self, item: pytest.Item, request: ReplayRequest) -> Replay:
        """Serves one request: a search for a fallback or origins, a summary of steps, a shadow or a plain replay."""
        if request.bisect:
            return FallbackSearch(
                lambda: self._replay(item, replace(request, fresh_fixtures=True)), request.bisect
            ).run()
        if request.steps:
            return self._steps(item, replace(request, fresh_fixtures=True), request.steps)
        if request.origins:
            return self._origins(item, request)
        before = self._inductor.count
        replay = self._shadow(item, request) if request.shadow else self._replay(item, request)
        replay.compiled = self._inductor.count > before or uses_ascend_backend()
        return replay

    def _replay(self, item: pytest.Item, request: ReplayRequest, *listeners: Listener) -> Replay:
        """Runs the test once, with the request's input index and tolerances."""
        required, equalities, self._reports = RequiredTolerances(), FailingEqualities(), []
        self._request, self._listeners = request, [required, *listeners] if measures(request) else []
        if continues_on_failure(request) and (request.input_index or isinstance(request, TrialRequest)):
            self._listeners.append(equalities)
        self.seeder.input_index = self._seed_offsets.input_index = request.input_index
        if isinstance(item, pytest.Function) and item.cls and "_instance" in vars(item):
            del item._instance  # pytest gives each run of a method its own instance.
            item._obj = None
        if continuous.is_poisoned(getattr(item, "cls", None)):
            self._fixtures.release(item.session)
        if not self._ranks.rank:
            self._ranks.order((request, self._tapes))
        if request.fresh_fixtures:
            self._fixtures.release(item.session)
        nextitem = None if request.fresh_fixtures else self._fixtures.prepare(item)
        reused = self._fixtures.holds_computed if self._recording else self._fixtures.holds_any
        self._started_a_process &= self._fixtures.holds_any
        self._children.reset_finished_classes()
        self.observer.current = Observation(item.nodeid, Recorder())
        with (
            self._ranks.gathering(
                item.nodeid, lambda: self.observer.current.outcome == "failed", self._give_up
            ) as ranks,
            ExitStack() as cleanup,
            self._temp_files.tracking(item.config, cleanup),
            warnings.catch_warnings(record=True) as caught,
        ):
            runtestprotocol(item, log=False, nextitem=nextitem)
        self.observer.current.merge_ranks(ranks)
        self._reports += [report.details for report in ranks if report.details]
        for warning in caught:
            self.observer.current.note_warning(str(warning.message))
        item._report_sections.clear()
        for key, tolerance in (item for report in self._reports for item in report.required.items()):
            required.add(key, tolerance)
        operand_hashes = self.observer.current.recorder.operand_hashes
        return Replay(
            result=equalities.mark_stored(self.observer.result(item)),
            error=self.observer.current.message,
            operand_hashes=operand_hashes,
            required=required.by_check,
            reused_fixtures=reused,
            child_hashes={check.digests for report in self._reports for check in report.checks if check.digests},
            redraws_fixtures=self._fixtures.uses_random_fixture(item),
            seconds_to_start=max((report.seconds_to_start for report in self._reports), default=0.0),
            device_lost=any(not report.details for report in ranks),
        )

    def _shadow(self, item: pytest.Item, request: ReplayRequest) -> Replay:
        """Replays the test under the shadow, and returns the replay with its verdicts.

        A replay counts only if its operands match the failing ones bit for bit. If taping changes a side's bits, that
        side is treated as opaque, with its values taken from a plain replay.
        """
        if self._started_a_process or (self._ranks.count > 1 and self._fixtures.holds_computed):
            # Another process's work in a cached fixture would look like input data.
            request = replace(request, fresh_fixtures=True)
        uses_cache = self._fixtures.holds_any and not request.fresh_fixtures
        replay = self._record(item, request, {})
        # This tape sees what a cached fixture computed only as input data. That can make a verdict inconclusive,
        # which a tape that includes the fixture's set-up resolves.
        inconclusive = replay.reused_fixtures and any(
            v.reason and v.reason is not Reason.OUT_OF_TIME for v in replay.verdicts.values()
        )
        request = replace(request, fresh_fixtures=True)
        if inconclusive or (uses_cache and _changed_checks(request, replay)):
            replay = self._record(item, request, {})
        if changed := _changed_checks(request, replay):
            calls: dict[CheckKey, list[tuple[bool, Operands]]] = defaultdict(list)
            plain = self._replay(item, request, lambda outcome: _save_operands(outcome, changed, calls))
            stable_checks = {
                c.key: c
                for c in plain.result.checks
                if plain.operand_hashes.get(c.key) == replay.operand_hashes.get(c.key)
            }
            changed = [key for key in changed if not may_be_retuned(request.measured.get(key), stable_checks.get(key))]
            opaque_replay = self._record(item, request, calls) if changed else replay
            for key in changed:
                call_counts = [[c.calls for c in r.result.checks if c.key == key] for r in (plain, opaque_replay)]
                if (
                    plain.operand_hashes.get(key) == request.shadow[key]
                    and call_counts[0] == call_counts[1]
                    and key in opaque_replay.verdicts
                    and key in calls
                    and self._ranks.count == 1
                ):
                    replay.verdicts[key] = _combine_verdicts(opaque_replay.verdicts[key], replay.verdicts.get(key))
                else:
                    replay.verdicts[key] = because(
                        Reason.NOT_REPRODUCED, "the float64 replay did not reproduce the failing values"
                    )
        return replay

    def _record(
        self,
        item: pytest.Item,
        request: ReplayRequest,
        calls: dict[CheckKey, list[tuple[bool, Operands]]],
        borrows: bool = True,
    ) -> Replay:
        """Replays the test while taping it, and diagnoses the requested checks.

        `calls` holds operands from a plain replay. If borrowed data changed, the test is taped again with copies.
        """
        if self._ranks.count > 1 and not self._ranks.rank:
            self._tapes = Path(tempfile.mkdtemp(dir=self.job.folder))
        recording = self._new_tape(borrows)
        inspector = Inspector(recording, self.watcher.locator.code_kinds, request.shadow, request.seconds, calls)
        with recording.running():
            replay = self._replay(item, request, inspector)
            inspector.finish(request.tries_edits)
        for key, verdict in (item for report in self._reports for item in report.verdicts.items()):
            inspector.add_verdict(key, verdict)
        if self._tapes and not self._ranks.rank:
            shutil.rmtree(self._tapes, ignore_errors=True)
        replay.verdicts, self._recording, self._tapes = inspector.verdicts, None, None
        replay.reused_fixtures &= inspector.analyzer.used_earlier_data
        return (
            self._record(item, request, calls, borrows=False) if recording.failure is BORROWED_DATA_CHANGED else replay
        )

    def _steps(self, item: pytest.Item, request: ReplayRequest, wanted: StepsRequest, borrows: bool = True) -> Replay:
        """Replays the test while taping it and tracing its changed statements, and summarises the checks' steps."""
        recording = self._new_tape(borrows)
        collector = StepCollector(recording, wanted, request.seconds)
        tracer = StatementTracer(recording.storages, wanted.statements)
        with recording.running():
            with tracer.running():
                replay = self._replay(item, request, collector)
            replay.steps = StepsAnswer(collector.computations(), tracer.executions, imported_files())
        self._recording = None
        return self._steps(item, request, wanted, False) if recording.failure is BORROWED_DATA_CHANGED else replay

    def _origins(self, item: pytest.Item, request: ReplayRequest) -> Replay:
        """Tapes the test until it is known where its checks' non-finite values and differing bits begin."""
        search, borrows = OriginSearch(request, OpNames(self.watcher.locator.code_kinds.relative)), True
        while True:
            search.begin(recording := self._new_tape(borrows))
            with recording.running():
                replay = self._replay(item, request, search)
                search.finish(replay)
            self._recording, borrows = None, borrows and recording.failure is not BORROWED_DATA_CHANGED
            if not search.needs_a_replay:
                return replace(replay, suspects=search.suspects)

    def _new_tape(self, borrows: bool) -> TapeRecorder:
        if not self._scanned:
            note_existing_tensors()
            self._scanned = True
        budget = self.settings.diagnose_memory * 2**20
        self._recording = TapeRecorder(self.watcher.device, budget, borrows=borrows, ranks=self._tapes)
        return self._recording


def _changed_checks(request: ReplayRequest, replay: Replay) -> list[CheckKey]:
    """Returns the checks whose operands in `replay` differ from those that failed."""
    return [key for key, hashes in request.shadow.items() if replay.operand_hashes.get(key) != hashes]


def _combine_verdicts(opaque: Verdict, taped: Verdict | None) -> Verdict:
    """Returns the `opaque` verdict, unless it is rounding and the `taped` verdict gave a reason against that.

    A replay whose bits differ verifies nothing, but a problem that it found still counts.
    """
    if taped is None or taped.reason is None or not opaque.cause.is_rounding:
        return opaque
    explanation = f"In a replay whose last bits differ: {taped.explanation}"
    return replace(taped, cause=Cause.UNVERIFIED, reason=Reason.NOT_REPRODUCED, explanation=explanation)


def _save_operands(
    outcome: Outcome, wanted: list[CheckKey], calls: dict[CheckKey, list[tuple[bool, Operands]]]
) -> None:
    """Appends a wanted check's outcome and copies of its operands to `calls`."""
    with unobserved():
        if outcome.key in wanted and (operands := operand_tensors(outcome.comparison)):
            calls[outcome.key].append((outcome.passed, (operands[0].clone(), operands[1].clone())))
