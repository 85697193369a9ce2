"""The pytest hooks that tell the watcher which test is running."""

import inspect
from collections.abc import Callable, Generator
from types import CodeType

import pytest
from _pytest.skipping import evaluate_xfail_marks

from tolbot.capture import hooks
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.locate import Locator
from tolbot.capture.watcher import Outcome, WatchedTest, Watcher
from tolbot.devices.base import Device
from tolbot.devices.convolutions import why_not_strict
from tolbot.model.errors import TolbotError
from tolbot.model.settings import Settings
from tolbot.model.tolerances import FILE_NAME, Tolerances
from tolbot.plugin.children.parent import ChildProcesses
from tolbot.plugin.parameters import parameters_of


class WatchPlugin:
    """Applies entries to the tests that have them. When `recording`, it watches every test for its listeners."""

    def __init__(
        self,
        config: pytest.Config,
        tolerances: Tolerances,
        settings: Settings,
        device: Device,
        *,
        recording: bool,
        replaying: bool = False,
    ) -> None:
        self.settings = settings
        self.watcher = Watcher(tolerances, Locator(CodeKinds(config.rootpath, settings.helpers)), device)
        # Listeners, called in order: when a test is set up, and when an error ends the session.
        self.on_test: list[Callable[[WatchedTest], None]] = []
        self.on_error: list[Callable[[TolbotError], None]] = []
        self._recording = recording
        self._notes: dict[str, None] = {}
        self._parameters: dict[str, str] = {}
        installed = hooks.install(self.watcher, settings.comparators, recording=recording, replaying=replaying)
        config.add_cleanup(installed.close)
        self.children = ChildProcesses(self.watcher, settings, installed)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        has_entries = self.watcher.tolerances.for_test
        self._parameters = parameters_of(item for item in session.items if self._recording or has_entries(item.nodeid))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self.watcher.locator.code_kinds.add_test_file(str(item.path))
        self.children.test_file = str(item.path)
        self._notes.clear()
        test = WatchedTest(item.nodeid, _code_of(item), _expects_failure(item), [self._note_entry])
        test.parameters = self._parameters.get(test.id)
        self.children.test = test
        for listener in self.on_test:
            listener(test)
        if self._recording or self.watcher.tolerances.for_test(test.id):
            self.watcher.begin(test)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        self.children.post_plans(getattr(item, "cls", None))
        try:
            return (yield)
        finally:
            self.children.gather()
            item.add_report_section("call", "tolbot", "\n".join(self._notes))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self.children.end()
            self.watcher.end()
            if error := self.watcher.error:
                for listener in self.on_error:
                    listener(error)
                pytest.exit(error.for_terminal(), pytest.ExitCode.USAGE_ERROR)

    def _note_entry(self, outcome: Outcome) -> None:
        """Adds a note to the report of a failing check that has an entry, since the test's source doesn't show it."""
        tolerance, entry, suspended = outcome.resolution
        if outcome.passed:
            return
        if entry:
            self._notes[f"{outcome.name}: {FILE_NAME} sets {tolerance} in place of {outcome.comparison.code}."] = None
        elif outcome.strict_entry_skipped:
            flags = why_not_strict(self.watcher.device)
            self._notes[f"{outcome.name}: its entry in {FILE_NAME} is for mode strict, but {flags}."] = None
        elif suspended and (test := self.watcher.test) and not suspended.matches_parameters(test.parameters):
            why = suspended.why_suspended(tolerance, test.parameters)
            self._notes[f"{outcome.name}: its entry in {FILE_NAME} is suspended: {why}."] = None
        elif suspended:
            self._notes[
                f"{outcome.name}: its entry in {FILE_NAME} is suspended. It replaced {suspended.replaced}, "
                f"but the code now has {tolerance}."
            ] = None


def _code_of(item: pytest.Item) -> CodeType | None:
    """Returns the code of the test function itself, below any decorators and hypothesis's wrapper."""
    function = getattr(item, "function", None)
    function = getattr(getattr(function, "hypothesis", None), "inner_test", function)
    return getattr(inspect.unwrap(function), "__code__", None) if function else None


def _expects_failure(item: pytest.Item) -> bool:
    owners = (getattr(item, "function", None), getattr(item, "cls", None))
    if any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners):
        return True
    return item.get_closest_marker("xfail") is not None and evaluate_xfail_marks(item) is not None
