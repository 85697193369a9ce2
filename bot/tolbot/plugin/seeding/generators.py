"""Finds the generators that test code makes at import with no seed, as in `rng = random.Random()`."""

import random
import sys
from pathlib import Path
from typing import Any

from tolbot.capture.sites.code_kinds import CodeKinds


class UnseededGenerators:
    """Seeds each `random.Random()` that test code creates at import.

    A library's generators are left alone: they pick file names and ports, which two processes must not share.
    """

    def __init__(self) -> None:
        self._found: list[tuple[random.Random, str]] = []
        self._seed = 0
        code_kinds, original = CodeKinds(Path.cwd(), ()), random.Random.__init__

        def __init__(generator: random.Random, x: Any = None) -> None:
            caller = sys._getframe(1)
            module = str(caller.f_globals.get("__name__"))
            at_import = x is None and caller.f_code.co_name == "<module>"
            if at_import and code_kinds.is_helper(caller.f_code.co_filename, module):
                self._found.append((generator, f"{module} {caller.f_lineno}"))
                x = f"{self._seed} {self._found[-1][1]}"
            original(generator, x)

        random.Random.__init__ = __init__  # type: ignore[method-assign, assignment]

    def seed(self, seed: int) -> None:
        self._seed = seed
        for generator, place in self._found:
            generator.seed(f"{seed} {place}")
