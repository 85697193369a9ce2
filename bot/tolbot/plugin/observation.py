"""Gathers what one execution of one test showed."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest

from tolbot.capture.recorder import Recorder
from tolbot.capture.watcher import WatchedTest
from tolbot.model.results import Failure, Flags, TestResult

MAX_MESSAGE = 2000
NO_DETERMINISTIC_KERNEL = r"(?s)(\S+) does not have a deterministic implementation|(.*?) defaults to a non-determinis"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Observation:
    id: str
    recorder: Recorder
    outcome: Literal["passed", "failed", "skipped"] = "passed"
    message: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    operators: set[str] = field(default_factory=set)
    flags: Flags = field(default_factory=dict)
    watched: WatchedTest | None = None

    def note(self, report: pytest.TestReport) -> None:
        """Subtests report too. One that fails, fails the test; one that is skipped doesn't skip it."""
        self.seconds[report.when] = report.duration
        if report.failed:
            self.outcome, self.message = "failed", self.message or describe_failure(report)
        elif report.skipped and self.outcome == "passed" and not hasattr(report, "context"):
            self.outcome = "skipped"

    def note_warning(self, text: str) -> None:
        if found := re.match(NO_DETERMINISTIC_KERNEL, text):
            self.operators.add(found[1] or found[2])

    def result(self, line: int | None, hint: str = "") -> TestResult:
        checks = list(self.recorder.checks.values())
        failure = None
        if self.outcome == "failed":
            stopped_by_check = any(not check.passed and not check.discarded for check in checks)
            message = self.message or "failed"
            failure = Failure(kind="check", message=message) if stopped_by_check else None
            failure = failure or Failure(kind="exception", message=message + hint)
        return TestResult(
            id=self.id,
            outcome=self.outcome,
            parameters=self.watched.parameters if self.watched else None,
            line=line,
            seconds=round(max(sum(self.seconds.values()), 0.0), 5),
            checks=checks,
            failure=failure,
            nondeterministic_ops=sorted(self.operators),
            flags=self.flags,
            metrics=self.watched.metrics if self.watched else [],
            unrepeatable=self.watched.unrepeatable if self.watched else None,
        )


def describe_failure(report: pytest.TestReport | pytest.CollectReport) -> str:
    details: Any = report.longrepr
    text = _COLOUR.sub("", getattr(getattr(details, "reprcrash", None), "message", None) or str(details))
    if report.when == "collect":
        text = "\n".join(line[1:].strip() for line in text.splitlines() if line.startswith("E ")) or text
    return text[:MAX_MESSAGE].encode(errors="replace").decode()
