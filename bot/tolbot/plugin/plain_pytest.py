"""Applies the entries of `tolerances.json` under plain pytest, and changes nothing else."""

from importlib.util import find_spec

import pytest

from tolbot.model.errors import TolbotError
from tolbot.model.settings import load_settings
from tolbot.model.tolerances import FILE_NAME, Tolerances
from tolbot.model.tolerances_file import MAX_BYTES, load_tolerances
from tolbot.plugin.abort import abort_on_error


def register_apply_plugin(config: pytest.Config) -> None:
    """Registers an `ApplyPlugin` if the project's `tolerances.json` is tolbot's and has entries."""
    path = config.rootpath / FILE_NAME
    with path.open("rb") as file:
        if b'"tolbot"' not in file.read(MAX_BYTES).replace(b"\0", b""):
            return  # Another tool's file of the same name.
    try:
        tolerances = load_tolerances(path)
    except TolbotError as error:
        raise pytest.UsageError(error.for_terminal()) from None
    if len(tolerances):
        config.pluginmanager.register(ApplyPlugin(tolerances))


class ApplyPlugin:
    """Reports the entries in pytest's header, and starts watching checks if a collected test has an entry."""

    def __init__(self, tolerances: Tolerances) -> None:
        self._tolerances = tolerances

    def pytest_report_header(self) -> str:
        count = len(self._tolerances)
        state = "in force" if find_spec("torch") else "not in force, since PyTorch is not installed"
        return f"tolbot: {count} {'entry' if count == 1 else 'entries'} of {FILE_NAME} {state}"

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Installs the hooks if a collected test has an entry.

        This is late so that conftest files import torch first, and torch is not imported unless an entry needs it.
        """
        if not any(self._tolerances.for_test(item.nodeid) for item in session.items) or not find_spec("torch"):
            return
        with abort_on_error():
            from tolbot.devices.select import first_available

            device = first_available()
            from tolbot.plugin.lifecycle import WatchPlugin

            settings = load_settings(session.config.rootpath)
            watch = WatchPlugin(session.config, self._tolerances, settings, device, recording=False)
        session.config.pluginmanager.register(watch)
