"""Sets up the device in a pytest process of `tolbot run`, then registers the plugins that the job needs."""

import gc
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tolbot.devices.base import Device
from tolbot.devices.select import select_device
from tolbot.model.device_specs import CPU
from tolbot.model.errors import InputError, TolbotError
from tolbot.model.settings import Settings, load_settings
from tolbot.model.tolerances import FILE_NAME
from tolbot.model.tolerances_file import load_tolerances
from tolbot.plugin.abort import abort_on_error
from tolbot.plugin.record.ranks import Ranks
from tolbot.plugin.record.sharding import SelectionPlugin, ignore_last_run
from tolbot.protocol.job import Job, read_job
from tolbot.protocol.journal import Broke, Finished, JournalWriter, Refused, Started, WorkerDied

_REPLAY_OPTIONS = {
    **dict.fromkeys(("numprocesses", "xmlpath", "report_log", "htmlpath"), None),
    **dict.fromkeys(("cacheclear", "distload"), False),
    "dist": "no",
    "log_file": os.devnull,
}


@contextmanager
def starting_job(config: pytest.Config, path: Path) -> Iterator[None]:
    """Starts the job that `path` describes. The first conftest files are imported inside this context."""
    job = read_job(path)
    if job.serves_replays:
        # pytest-cov is about to start, which erases the real run's data.
        config.known_args_namespace.cov_source = []
    session = SessionPlugin(job)
    config.pluginmanager.register(session)
    if not job.serves_replays:
        yield
        return
    errors = _ReplayErrors(session.journal)
    config.pluginmanager.register(errors)
    try:
        yield
    except (Exception, SystemExit) as error:
        errors.end(error.__cause__ or error)


@contextmanager
def _gc_frozen() -> Iterator[None]:
    """Pauses the garbage collector, then freezes all objects, so that it never scans what importing torch creates."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


class SessionPlugin:
    """Runs one job in this pytest process, and writes the session's start, end and errors to the journal."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.journal = JournalWriter(job.folder)
        self._ranks = Ranks(job)
        self._failed_reports = 0
        self._tests_failed = False
        with abort_on_error(self._write_refusal), _gc_frozen():
            from tolbot.plugin.seeding.draws import DrawTracker
            from tolbot.plugin.seeding.seeds import Seeder

            if job.device == CPU.name:  # A conftest file may pick the device as it is imported.
                from tolbot.devices.unsupported import hide_unsupported

                hide_unsupported()
            self._server = None
            if job.serves_replays:
                from tolbot.plugin.replay.server import ReplayPlugin

                self._server = ReplayPlugin(job, self._ranks, self.journal)
            self.seeder = DrawTracker(job) if job.tracks_draws and not self._server else Seeder(job.seed, job)

    def _write_refusal(self, error: TolbotError) -> None:
        self.journal.write(Refused(str(error), error.exit_code))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        """Overrides options so that replays run in this one process and leave the real run's reports alone.

        In any job, it also makes pytest ignore its cache of the last run, and exit with 0 if tests merely failed.
        """
        if self.job.serves_replays:
            for name, value in _REPLAY_OPTIONS.items():
                if hasattr(config.option, name):
                    setattr(config.option, name, value)
        elif self.job.ranks > 1 and getattr(config.option, "numprocesses", None):
            with abort_on_error(self._write_refusal):
                raise InputError("--ranks: can't be combined with pytest-xdist. Pass `-n 0` to pytest.")
        if self.job.rank:
            config.option.maxfail = 0  # Rank 0 says when to stop.
        ignore_last_run(config, () if self.job.serves_replays else self.job.args)
        self.seeder.pytest_cmdline_main(config)
        try:
            status = yield
        except Exception as error:
            if not hasattr(config, "workerinput"):
                self.journal.write(Broke(ascii(error)[:300]))
            raise
        # The journal reports failing tests, which frees the exit code to report a failure at exit.
        return 0 if self._tests_failed and status == pytest.ExitCode.TESTS_FAILED else status

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool | None:
        """Stops pytest-timeout from timing a replay, which is slower than the test and has a budget of its own."""
        return True if self.job.serves_replays else None

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Configures the device after the conftest files, so that they can choose the GPUs but not undo the mode."""
        if config.pluginmanager.has_plugin("dsession"):
            config.pluginmanager.register(_XdistController(self.journal))
            return
        with abort_on_error(self._write_refusal):
            device = self.seeder.device = select_device(self.job.device)
            device.configure(self.job.mode)
            os.environ["TOLBOT_DEVICE"] = device.name
            root, settings = config.rootpath, load_settings(config.rootpath)
            if not settings.deterministic_algorithms:
                from tolbot.devices.flags import allow_nondeterministic_algorithms

                allow_nondeterministic_algorithms()
            plugins = self._plugins(config, settings, device)
            self.journal.write(Started(str(root), device.describe()))
        for plugin in plugins:
            config.pluginmanager.register(plugin)

    def _plugins(self, config: pytest.Config, settings: Settings, device: Device) -> list[object]:
        """Returns the plugins to register, either for serving replays or for recording a run."""
        from tolbot.plugin.lifecycle import WatchPlugin
        from tolbot.plugin.record.results_writer import JournalPlugin
        from tolbot.plugin.record.support_files import support_files

        tolerances = load_tolerances(config.rootpath / FILE_NAME)
        watch = WatchPlugin(
            config, tolerances, settings, device, recording=True, replaying=bool(self.job.serves_replays)
        )
        watch.on_error.append(self._write_refusal)
        watch.children.folder, watch.children.seeder = self.job.folder, self.seeder
        watch.children.on_start.append(lambda plan: setattr(plan, "job", self.job))
        job_plugin = (
            self._server.attach(watch, self.seeder)
            if self._server
            else SelectionPlugin(self.job, self.journal, partial(support_files, watch.watcher.locator.code_kinds))
        )
        listener = self._server or JournalPlugin(self.job, self.journal, watch, self.seeder, self._ranks)
        return [self.seeder, watch, listener.observer, listener, job_plugin]

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self._failed_reports += report.failed

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if hasattr(session.config, "workerinput"):
            return
        added = session.testsfailed > self._failed_reports or (session.shouldfail and not session.config.option.maxfail)
        if added:
            self.journal.write(Broke("a failure that a plugin or a conftest file added to the session"))
        self._tests_failed = exitstatus == pytest.ExitCode.TESTS_FAILED
        if self.job.rank:  # Nobody reads its journal, so its exit code must tell.
            self._tests_failed &= bool(self._failed_reports) and not added
        stopped = exitstatus > pytest.ExitCode.TESTS_FAILED or session.shouldfail
        if not stopped and (failure := self._ranks.failure_at_exit()):
            self.journal.write(Broke(failure))
        self.journal.write(Finished(int(exitstatus)))


class _ReplayErrors:
    """Reports exceptions outside the tests to `tolbot run`, since nobody reads a replay's output."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    def end(self, error: BaseException) -> None:
        """Reports the error and exits at once. A normal exit would let plugins overwrite the real run's reports."""
        self._journal.write(Broke(_describe_error(error)))
        os._exit(pytest.ExitCode.INTERNAL_ERROR)

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.end(excinfo.value)

    pytest_keyboard_interrupt = pytest_internalerror

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        if call.when == "collect" and call.excinfo:
            error = call.excinfo.value
            self._journal.write(Broke(_describe_error(error.__cause__ or error), in_collection=True))


def _describe_error(error: BaseException) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text[:300].encode(errors="replace").decode()


class _XdistController:
    """Reports crashed workers from xdist's controller process, which runs no tests itself."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self._journal.write(WorkerDied(crashitem))
