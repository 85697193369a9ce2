"""The pytest hooks that build an `Observation` of each test, in a run and in its replays."""

import warnings
from collections.abc import Callable, Generator

import pytest

from tolbot.capture.recorder import Recorder
from tolbot.capture.watcher import Outcome, WatchedTest
from tolbot.model.results import TestResult
from tolbot.plugin.observation import NO_DETERMINISTIC_KERNEL, Observation
from tolbot.plugin.watching import WatchPlugin


class ObserverPlugin:
    def __init__(self, watch: WatchPlugin, recorder_for: Callable[[str], Recorder]) -> None:
        self.current = Observation("", Recorder())
        self.watcher, self._recorder_for = watch.watcher, recorder_for
        self._flags = self.watcher.device.flags()
        watch.on_test.append(self._begin)

    def _begin(self, test: WatchedTest) -> None:
        # tolbot's own flag causes this warning, so a project's `-W error` must not turn it into a failure.
        warnings.filterwarnings("always", NO_DETERMINISTIC_KERNEL)
        self.current = Observation(test.id, self._recorder_for(test.id), watched=test)
        test.listeners += [self.current.recorder, self.current.note_outcome, self._note_flags]

    def result(self, item: pytest.Item) -> TestResult:
        hint, line = "", item.location[1]
        library = self.watcher.failed_in_library
        asserted = (self.current.message or "").startswith(("AssertionError", "assert "))
        if asserted and self.watcher.awaited:
            names = ", ".join(self.watcher.awaited)
            hint = f"\n`comparators` in [tool.tolbot] names {names}, whose module was not imported. Check its spelling."
        if asserted and library:
            name = self.watcher.locator.origins.relative(library)
            hint = (
                f"\nA comparison failed under {name}, which counts as library code. "
                f'If it is a test helper, add "{name}" to `helpers` in [tool.tolbot].'
            )
        return self.current.result(None if line is None else max(line + 1, 0), hint)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self.current.note(report, call.excinfo.value if call.excinfo else None)
        return report

    def _note_flags(self, _: Outcome) -> None:
        flags = self.watcher.device.flags()
        if flags != self._flags:
            self.current.flags.update(item for item in flags.items() if item not in self._flags.items())
