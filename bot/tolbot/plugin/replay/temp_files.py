"""Removes the temporary files of each replay, and of each shared fixture, as it ends."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from tolbot.capture.sites.code_kinds import CodeKind, CodeKinds


class TempFiles:
    """Tracks what pytest's `tmp_path` fixtures and test code's calls of `tempfile` create."""

    def __init__(self, code_kinds: CodeKinds, scratch: str) -> None:
        self._code_kinds, self._scratch = code_kinds, scratch
        self._owner: ExitStack | None = None
        sys.addaudithook(self._audit_hook)

    @contextmanager
    def tracking(self, config: pytest.Config, owner: ExitStack) -> Iterator[None]:
        """Removes the temporary files created inside this context when `owner` closes.

        No path is used twice, since a suite may cache by path.
        """
        factory: Any = getattr(config, "_tmp_path_factory", SimpleNamespace(_basetemp=None))
        folder, before = tempfile.mkdtemp(dir=self._scratch), (self._owner, factory._basetemp)
        owner.callback(_remove, folder)
        self._owner, factory._basetemp = owner, Path(folder).resolve()
        try:
            yield
        finally:
            self._owner, factory._basetemp = before

    def _audit_hook(self, event: str, args: tuple[Any, ...]) -> None:
        """Tracks a path that test code gets from `tempfile`. A library's paths are left, as they may hold a cache."""
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp") and self._owner:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals is vars(tempfile):
                frame = frame.f_back
            if self._code_kinds.of(frame) is CodeKind.TEST:
                self._owner.callback(_remove, os.path.abspath(args[0]))


def _remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.unlink(path)
