"""Gathers the checks, errors and flags of one execution of a test into a `TestResult`."""

import os
import re
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

from tolbot.capture.hints import hint
from tolbot.capture.recorder import Recorder, renamed
from tolbot.capture.unique_names import ambiguous_texts
from tolbot.capture.watcher import Outcome, WatchedTest
from tolbot.capture.zero_outputs import ZeroOutputs
from tolbot.model.node_id import NodeId
from tolbot.model.results import Failure, Flags, TestResult
from tolbot.model.text import without_colour
from tolbot.plugin.children.plans import ChildReport
from tolbot.plugin.lifecycle import WatchPlugin
from tolbot.plugin.record.ranks import RankReport, Ranks

MAX_MESSAGE = 2000
NO_DETERMINISTIC_KERNEL = r"(?s)(\S+) does not have a deterministic implementation|(.*?) defaults to a non-determinis"
# All but the innermost frame of a traceback that a child process put in the message. They would hide its error.
_CHILD_FRAMES = re.compile(r'^Traceback \(most recent call last\):\n(?: .*\n)*(?=  File ")', re.MULTILINE)


@dataclass
class Observation:
    """Everything that has been seen so far in one execution of a test."""

    id: str
    recorder: Recorder
    outcome: Literal["passed", "failed", "skipped"] = "passed"
    message: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    nondeterministic_ops: set[str] = field(default_factory=set)
    flags: Flags = field(default_factory=dict)
    watched: WatchedTest | None = None
    # An error in set-up or teardown that no check explains.
    _fixture_error: str | None = None
    # Such an error in the test's body, which keeps running after a check fails in a subtest.
    _body_error: str | None = None
    _failed_since_report: int = 0
    # Each report arrives twice: when it is made, and when it is logged, which a plugin may delay.
    _seen: list[pytest.TestReport] = field(default_factory=list)
    raised_at: str | None = None
    zeros: ZeroOutputs = field(default_factory=ZeroOutputs)

    def note_outcome(self, outcome: Outcome) -> None:
        self._failed_since_report += not outcome.passed and not outcome.site.discarded

    def merge_children(self, children: list[ChildReport]) -> None:
        """Merges the children's checks into the test's, like a loop's iterations, unless their lines differ."""
        assert self.watched
        processes = [self.watched.names.places(), *(child.places for child in children)]
        texts = ambiguous_texts(processes)
        own_names, *child_names = (
            {name: site.by_source for name, site in p.items() if site.text in texts} for p in processes
        )
        self.recorder.rename(own_names)
        for child, names in zip(children, child_names, strict=True):
            self.recorder.merge(renamed(child.checks, names), child.operand_hashes)
            self._failed_since_report += sum(not (check.passed or check.discarded) for check in child.checks)
            self.watched.metrics += child.metrics

    def merge_ranks(self, reports: list[RankReport]) -> None:
        """Merges in how the test went on the other ranks. It fails if it fails on any, and skips if it does on all.

        Where a check fails, another rank's exception may only follow from that. A replay shows whether it does.
        """
        failures = [(report, failure) for report in reports if (failure := report.result.failure)]
        by_check = [report for report, failure in failures if failure.kind == "check"]
        if by_check and all(check.passed or check.discarded for check in self.recorder.checks.values()):
            self.message = self._body_error = None
        for report, failure in sorted(failures, key=lambda pair: pair[1].kind != "check"):
            self.message = self.message or f"On rank {report.rank}: {report.message or failure.message}"
            self.raised_at = self.raised_at or failure.raised_at
            self._fixture_error = self._fixture_error or (failure.around and f"On rank {report.rank}: {failure.around}")
        outcomes = {self.outcome, *(report.result.outcome for report in reports)}
        self.outcome = "failed" if failures or "failed" in outcomes else "passed" if "passed" in outcomes else "skipped"
        self.nondeterministic_ops.update(*(report.result.nondeterministic_ops for report in reports))
        if self.watched and reports:
            self.merge_children([report.details for report in reports if report.details])
            for report in reports:
                self.watched.unrepeatable = self.watched.unrepeatable or report.result.unrepeatable

    def note_report(self, report: pytest.TestReport, raised: BaseException | None = None) -> None:
        """Updates the outcome from one of pytest's reports.

        Subtests report too. A failed subtest fails the test, but a skipped one doesn't skip it.
        """
        self.seconds[report.when] = report.duration
        if report not in self._seen and not hasattr(report, "context"):
            if report.failed and _count_errors(raised) > self._failed_since_report:
                error = f"In {report.when}: {_describe_group(raised) or describe_failure(report)}"
                if report.when == "call":
                    self._body_error = self._body_error or error
                else:
                    self._fixture_error = self._fixture_error or error
            self._seen.append(report)
            self._failed_since_report = 0
        if report.failed:
            self.outcome, self.message = "failed", self.message or describe_failure(report)
            self.raised_at = self.raised_at or _raised_at(report)
        elif report.skipped and self.outcome == "passed" and not hasattr(report, "context"):
            self.outcome = "skipped"

    def note_warning(self, text: str) -> None:
        """Notes the operator that a warning names as having no deterministic implementation."""
        if found := re.match(NO_DETERMINISTIC_KERNEL, text):
            self.nondeterministic_ops.add(found[1] or found[2])

    def result(self, line: int | None, hint: str = "") -> TestResult:
        """Builds the test's result. `hint` is appended to the message of a failure that no check caused."""
        checks = list(self.recorder.checks.values())
        self.zeros.fill(checks)
        failure = None
        if self.outcome == "failed":
            stopped_by_check = any(not check.passed and not check.discarded for check in checks)
            message = self.message or "failed"
            failure = Failure(kind="check" if stopped_by_check else "exception", message=message)
            if not stopped_by_check:
                failure.message, failure.raised_at = message + hint, self.raised_at
            if errors := list(filter(None, (self._body_error if stopped_by_check else None, self._fixture_error))):
                failure.add_error("\n".join(errors))
        return TestResult(
            id=self.id,
            outcome=self.outcome,
            parameters=self.watched.parameters if self.watched else None,
            line=line,
            seconds=round(max(sum(self.seconds.values()), 0.0), 5),
            checks=checks,
            failure=failure,
            nondeterministic_ops=sorted(self.nondeterministic_ops),
            flags=self.flags,
            metrics=self.watched.metrics if self.watched else [],
            unrepeatable=self.watched.unrepeatable if self.watched else None,
        )


def _count_errors(raised: BaseException | None) -> int:
    """Counts the errors in `raised`. pytest combines the errors of several fixtures into one group."""
    return sum(map(_count_errors, raised.exceptions)) if isinstance(raised, BaseExceptionGroup) else 1


def _describe_group(raised: BaseException | None) -> str | None:
    """Returns the errors of an exception group as text, or None if `raised` is not a group."""
    return ascii(raised.exceptions)[:MAX_MESSAGE] if isinstance(raised, BaseExceptionGroup) else None


def _raised_at(report: pytest.TestReport) -> str | None:
    """Returns the "file:line" at which the report's error was raised, if known."""
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash and f"{os.path.relpath(crash.path).rpartition('site-packages/')[2]}:{crash.lineno}"


def describe_failure(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Returns the error message of a failed report, without colour codes and with its length limited."""
    details: Any = report.longrepr
    text = without_colour(getattr(getattr(details, "reprcrash", None), "message", None) or str(details))
    if report.when == "collect":
        text = "\n".join(line[1:].strip() for line in text.splitlines() if line.startswith("E ")) or text
    text = _CHILD_FRAMES.sub("", text)
    return text[:MAX_MESSAGE].encode(errors="replace").decode()


class ObserverPlugin:
    """Keeps an `Observation` of the running test up to date."""

    def __init__(self, watch: WatchPlugin, ranks: Ranks, recorder_for: Callable[[str], Recorder]) -> None:
        self._ranks = ranks
        self.current = Observation("", Recorder())
        self.watcher, self._recorder_for = watch.watcher, recorder_for
        self._hint = ""
        self._flags = self.watcher.device.flags()
        watch.on_test.append(self._begin)
        watch.children.on_start.append(lambda plan: setattr(plan, "recorder", recorder_for(plan.test)))
        watch.children.on_report.append(lambda reports: self.current.merge_children(reports))

    def _begin(self, test: WatchedTest) -> None:
        # tolbot's own flag causes this warning, so a project's `-W error` must not turn it into a failure.
        warnings.filterwarnings("always", NO_DETERMINISTIC_KERNEL)
        self.current = Observation(test.id, self._recorder_for(test.id), watched=test)
        test.listeners += [self.current.recorder, self.current.zeros, self.current.note_outcome, self._note_flags]
        self._hint = ""

    def result(self, item: pytest.Item) -> TestResult:
        file, line, _ = item.location
        result = self.current.result(None if line is None else max(line + 1, 0), self._hint)
        if line is not None and file != NodeId(item.nodeid).file:
            path = os.path.normpath(item.config.rootpath / file)
            result.file = None if path == str(item.path) else self.watcher.locator.code_kinds.relative(path)
        return result

    def rank_report(self, result: TestResult) -> RankReport:
        """Returns the report with which another rank tells rank 0 of this result."""
        places = self.current.watched.names.places() if self.current.watched else {}
        details = ChildReport(result.checks, self.current.recorder.operand_hashes, result.metrics, places)
        return RankReport(self._ranks.rank, result, details, self.current.message)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.excinfo and not self.current.message:
            self._hint = hint(self.watcher, call.excinfo.value)
        self.current.note_report(report, call.excinfo.value if call.excinfo else None)
        if report.failed and self._ranks.rank:
            self._ranks.report(self.rank_report(self.result(item))._replace(is_final=False))
        return report

    def _note_flags(self, _: Outcome) -> None:
        """Notes the device flags that differ, at a check, from those that the session started with."""
        flags = self.watcher.device.flags()
        if flags != self._flags:
            self.current.flags.update(item for item in flags.items() if item not in self._flags.items())
