"""Removes the temporary files of each replay as it ends."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pytest

from tolbot.capture.sites.origins import Origin, Origins


class Tidier:
    def __init__(self, origins: Origins, scratch: str) -> None:
        self._origins, self._scratch = origins, scratch
        self._made: list[str] = []
        self._in_a_replay = False
        sys.addaudithook(self._note)

    @contextmanager
    def replay(self, config: pytest.Config) -> Iterator[None]:
        """No path is used twice, since a suite may cache what it loaded by its path."""
        self._made = [tempfile.mkdtemp(dir=self._scratch)]
        if factory := getattr(config, "_tmp_path_factory", None):
            factory._basetemp = Path(self._made[0]).resolve()
        self._in_a_replay = True
        try:
            yield
        finally:
            self._in_a_replay = False
            for path in self._made:
                shutil.rmtree(path, ignore_errors=True)
                with suppress(OSError):
                    os.unlink(path)

    def _note(self, event: str, args: tuple[Any, ...]) -> None:
        """Only what test code asks `tempfile` for. A library may keep a cache in what it asks for."""
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp") and self._in_a_replay:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals is vars(tempfile):
                frame = frame.f_back
            if self._origins.of(frame) is Origin.TEST:
                self._made.append(os.path.abspath(args[0]))
