"""Writes each test's result to the journal as soon as the test ends."""

import os
import warnings
from collections.abc import Generator

import pytest

from tolbot.capture.recorder import Recorder
from tolbot.capture.watcher import WatchedTest
from tolbot.model.errors import NothingMeasuredError
from tolbot.model.results import Failure, TestResult
from tolbot.plugin.lifecycle import WatchPlugin
from tolbot.plugin.record.observation import Observation, ObserverPlugin, describe_failure
from tolbot.plugin.record.ranks import RankReport, Ranks
from tolbot.plugin.record.sharding import shard_of
from tolbot.plugin.seeding.draws import DrawTracker
from tolbot.plugin.seeding.seeds import Seeder
from tolbot.protocol.job import Job
from tolbot.protocol.journal import Began, Ended, JournalWriter, Refused


class JournalPlugin:
    """Journals collection errors, and the start and the result of each test."""

    def __init__(self, job: Job, journal: JournalWriter, watch: WatchPlugin, seeder: Seeder, ranks: Ranks) -> None:
        self._ranks, self._failures = ranks, 0
        self.job, self.journal, self._device = job, journal, watch.watcher.device
        self._check_failed_before = False
        self._tracker = tracker = seeder if isinstance(seeder, DrawTracker) else None
        if tracker:
            watch.children.on_start.append(lambda _: tracker.note_child())
        # This must run before the observer's listener, which discards the previous attempt.
        watch.on_test.append(self._note_attempt)
        self.observer = ObserverPlugin(
            watch,
            ranks,
            lambda test: Recorder(hash_all=job.hash_all, extra_tolerances=job.base_tolerances.get(test, ())),
        )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        name = report.nodeid or "."
        if report.failed:
            failure = Failure(kind="collection", message=describe_failure(report))
            self.journal.write(Ended(TestResult(id=name, outcome="failed", failure=failure)))
        elif report.skipped and shard_of(name, self.job.shard[1]) == self.job.shard[0]:
            self.journal.write(Ended(TestResult(id=name, outcome="skipped")))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Refuses to run unless every rank has collected the same tests, in the same order."""
        collected = [item.nodeid for item in session.items], session.testsfailed
        if self._ranks.rank:
            self._ranks.report(collected)
            return (yield)
        for rank, theirs in enumerate(self._ranks.gather(), 1):
            if theirs != collected:
                what = "collected other tests than rank 0" if theirs else "ended before it had collected the tests"
                message = f"--ranks: rank {rank} {what}. Every rank must run the same tests, in the same order."
                self.journal.write(Refused(message, NothingMeasuredError.exit_code))
                pytest.exit(message, pytest.ExitCode.USAGE_ERROR)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.observer.current = Observation(item.nodeid, Recorder())
        self._check_failed_before = False
        self.journal.write(Began(item.nodeid, os.getpid()))
        allocations = self._device.allocations()

        def give_up(reports: list[RankReport]) -> None:
            self.observer.current.merge_ranks(reports)
            self.journal.write(Ended(_with_crashes(self._result(item), reports), True, ends_process=True))

        with self._ranks.gathering(item.nodeid, lambda: self.observer.current.outcome == "failed", give_up) as reports:
            handled = yield
        self.observer.current.merge_ranks(reports)
        result, used_device = _with_crashes(self._result(item), reports), self._device.allocations() > allocations
        if (used_device or result.outcome == "failed") and (why := self._device.failure()):
            # As after a crash, the other tests get a new process.
            test_message = f"\n{result.failure.message}" if result.failure else ""
            message = item.session.shouldstop = f"The test left the device unusable: {why}."
            result.outcome, result.failure = "failed", Failure(kind="crash", message=message + test_message)
        self.journal.write(Ended(result, used_device))
        self._keep_ranks_in_step(item.session, result)
        return handled

    def _keep_ranks_in_step(self, session: pytest.Session, result: TestResult) -> None:
        """Lets no rank start the next test before all have ended this one. Rank 0 decides whether they go on."""
        if self._ranks.rank:
            self._ranks.report(self.observer.rank_report(result))
            session.shouldstop = self._ranks.next_order()
            return
        if result.failure and result.failure.kind == "crash":
            session.shouldstop = result.failure.message
        self._failures += result.outcome == "failed"
        if self._ranks.count > 1 and 0 < (session.config.option.maxfail or 0) <= self._failures:
            session.shouldfail = f"stopping after {self._failures} failures"  # pytest counts only this rank's.
        self._ranks.order(session.shouldstop or session.shouldfail)

    def _note_attempt(self, test: WatchedTest) -> None:
        """Remembers whether a check failed in an earlier attempt at this test.

        pytest-rerunfailures sets a failed test up again. Each attempt has the same seed, and the last one counts.
        """
        before = self.observer.current
        failure = before.result(None).failure if before.id == test.id else None
        self._check_failed_before |= failure is not None and failure.kind == "check"

    def _result(self, item: pytest.Item) -> TestResult:
        result = self.observer.result(item)
        result.draws = self._tracker.draws_of(item) if self._tracker else None
        if result.outcome == "passed" and self._check_failed_before:
            result.unrepeatable = "A check failed, then passed in a rerun with the same seed."
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Notes logged reports too, since a plugin that runs tests in another process only logs them here."""
        if report.nodeid == self.observer.current.id:
            self.observer.current.note_report(report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        self.observer.current.note_warning(str(warning_message.message))


def _with_crashes(result: TestResult, reports: list[RankReport]) -> TestResult:
    """Makes the result a crash if it was one on another rank, so that the remaining tests get new processes."""
    for report in reversed(reports):
        if (failure := report.result.failure) and failure.kind == "crash":
            result.failure = Failure(kind="crash", message=f"On rank {report.rank}: {failure.message}")
    return result
