"""The pytest hooks that build an `Observation` of each test, in a run and in its replays."""

import os
import warnings
from collections.abc import Callable, Generator

import pytest

from tolbot.capture.hints import hint
from tolbot.capture.recorder import Recorder
from tolbot.capture.watcher import Outcome, WatchedTest
from tolbot.model.results import TestResult
from tolbot.plugin.lifecycle import WatchPlugin
from tolbot.plugin.record.observation import NO_DETERMINISTIC_KERNEL, Observation


class ObserverPlugin:
    def __init__(self, watch: WatchPlugin, recorder_for: Callable[[str], Recorder]) -> None:
        self.current = Observation("", Recorder())
        self.watcher, self._recorder_for = watch.watcher, recorder_for
        self._hint = ""
        self._flags = self.watcher.device.flags()
        watch.on_test.append(self._begin)
        watch.children.on_start.append(lambda plan: setattr(plan, "recorder", recorder_for(plan.test)))
        watch.children.on_report.append(lambda reports: self.current.take(reports))

    def _begin(self, test: WatchedTest) -> None:
        # tolbot's own flag causes this warning, so a project's `-W error` must not turn it into a failure.
        warnings.filterwarnings("always", NO_DETERMINISTIC_KERNEL)
        self.current = Observation(test.id, self._recorder_for(test.id), watched=test)
        test.listeners += [self.current.recorder, self.current.zeros, self.current.note_outcome, self._note_flags]
        self._hint = ""

    def result(self, item: pytest.Item) -> TestResult:
        file, line, _ = item.location
        result = self.current.result(None if line is None else max(line + 1, 0), self._hint)
        if line is not None and file != item.nodeid.partition("::")[0]:
            path = os.path.normpath(item.config.rootpath / file)
            result.file = None if path == str(item.path) else self.watcher.locator.origins.relative(path)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and call.excinfo and not self.current.message:
            self._hint = hint(self.watcher, call.excinfo.value)
        self.current.note(report, call.excinfo.value if call.excinfo else None)
        return report

    def _note_flags(self, _: Outcome) -> None:
        flags = self.watcher.device.flags()
        if flags != self._flags:
            self.current.flags.update(item for item in flags.items() if item not in self._flags.items())
