"""Works out how the checkout differs from the base, and which versions of the base's code a test may be run on."""

import filecmp
import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path, PurePath

from tolbot.model.test_code import is_named_in_helpers, is_named_like_test_code
from tolbot.model.tolerances import FILE_NAME
from tolbot.run.against.git import Revision
from tolbot.run.against.imports import TOLBOT, imported_as
from tolbot.run.against.statements import Diff, lines_of, read_source
from tolbot.run.against.test_files import only_in_the_change, with_base_helpers

_COMPILED = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".pxd", ".rs", ".so"}
# They set up the tests, so the change's are used.
_SETTINGS = {"pyproject.toml", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini", "setup.cfg", FILE_NAME}
_PROSE = ".md", ".rst"


class NotComparableError(Exception):
    """The base's code can't be run. The message is a clause that says why."""


class TestCode(Enum):
    """The test files that go with the base's code."""

    __test__ = False

    # The change's tests and fixtures, with the base's other definitions, such as a kernel.
    MERGED = auto()
    # With the change's new data files too. For a test that can't run as above, or gets other inputs there.
    OF_THE_CHANGE = auto()
    # For a test that computes everything itself.
    OF_THE_BASE = auto()


class BaseCode:
    """The difference between the checkout and a commit. A path is a string, from the repository's top folder."""

    def __init__(
        self, revision: Revision, root: Path, test_files: Collection[str], helpers: Sequence[str], scratch: Path
    ) -> None:
        """Compares the two. `root` is pytest's root folder, and `test_files` are under it."""
        self.revision, self.top, self.root, self.scratch = revision, revision.top, root.resolve(), scratch.resolve()
        self._test_files, self._helpers = {self.root / file for file in test_files}, helpers
        environment = f"{os.path.relpath(sys.prefix, self.top)}{os.sep}"
        listed = (path for path in revision.checkout_files() if not path.startswith(environment))
        self.present = [path for path in listed if os.path.lexists(self.top / path)]
        self.modules = {path for path in self.present if path.endswith(".py")}
        # Holds the commit's version of each changed file.
        self.old = self.scratch / "base-files"
        in_base, maybe_changed = set(revision.files()), set(revision.maybe_changed())
        revision.extract(maybe_changed & in_base, self.old)
        compiled = (path for path in maybe_changed if PurePath(path).suffix in _COMPILED or (self.top / path).is_dir())
        if built := next(filter(self._is_changed, sorted(compiled)), None):
            raise NotComparableError(f"{built} has changed, and the base's build of it is not here")
        changed = sorted(filter(self._is_changed, (maybe_changed & in_base) | (self.modules - in_base)))
        # The project's own changed files, which are always the base's, and the changed modules of test code.
        self.reverted = [path for path in changed if not self.is_test_code(path)]
        self.changed_tests = [path for path in changed if path in self.modules and self.is_test_code(path)]
        self.changed_data = [path for path in self.reverted if not path.endswith((".py", *_PROSE))]
        # An untracked file may be a test's own output, so it counts only inside a package.
        new_files = (path for path in self.present if path not in in_base and path not in self.modules)
        added = (p for p in new_files if p in maybe_changed or str(PurePath(p).parent / "__init__.py") in self.modules)
        self.added_data = {p for p in added if not (self.is_test_code(p) or p.endswith((*_PROSE, *_COMPILED)))}
        # The base's helpers may import them.
        removed = (path for path in changed if path.endswith(".py") and path not in self.modules)
        self.removed_helpers = [p for p in removed if self.is_test_code(p) and PurePath(p).name != "conftest.py"]
        # Maps a module that the change removed to the new one that has most of its lines.
        self._renamed = self._find_renamed()
        # The lines of test files that the base lacks, by real path.
        self.new_test_lines = {str(self.top / p): only_in_the_change(*self._sources(p)) for p in self.changed_tests}
        self.test_sources, self.diff = cache(self._test_sources), cache(self._diff)
        self.diff(TestCode.MERGED)

    def folder(self, tests: TestCode) -> Path:
        """Returns where a version of the base's code is laid out."""
        return self.scratch / f"base-{tests.value}" / self.top.name

    def places(self, tests: TestCode | None) -> dict[str, str]:
        """Maps the real path of each changed module, in a version or in the checkout, to the change's path."""
        paths = (*self.reverted, *self.changed_tests)
        if tests:
            return {str(self.folder(tests) / path): self._renamed.get(path, path) for path in paths}
        copies = {str(copy): path for path in self.reverted for _, copy in imported_as(self.top, path)}
        return {str(self.top / path): path for path in paths} | copies

    def modules_of_the_change(self, tests: TestCode) -> set[str]:
        """Returns the real paths that would give a process the change's code in place of this version's."""
        swapped = {*self.reverted, *self.test_sources(tests)}
        # Any module of the checkout may read a changed data file beside it.
        readers = (self.top / path for path in self.modules if self.changed_data or self.added_data)
        changed = {file for file, path in self.places(None).items() if path in swapped}
        return changed | {str(module) for module in readers if not module.is_relative_to(TOLBOT)}

    def is_test_code(self, path: str) -> bool:
        """Returns whether a file is a test, or belongs to the tests: a helper, their data or their settings."""
        if self.top / path in self._test_files or PurePath(path).name in _SETTINGS:
            return True
        inside = PurePath(os.path.relpath(self.top / path, self.root))
        module = ".".join(inside.with_suffix("").parts)
        named = is_named_like_test_code(inside.stem, inside.parts[:-1], module)
        return named or is_named_in_helpers(inside, module, self._helpers)

    def is_in_test_code(self, file: str) -> bool:
        """Returns whether a real path of the change's process lies in test code."""
        return Path(file).is_relative_to(self.top) and self.is_test_code(os.path.relpath(file, self.top))

    def shown(self, file: str) -> str:
        """Returns a path as reports give it: from pytest's root folder, or from an installed package's name on."""
        *installed, inside = re.split(r"/(?:site|dist)-packages/", file)
        return inside if installed else os.path.relpath(self.top / self.without_folders(file), self.root)

    def without_folders(self, text: str) -> str:
        for tests in TestCode:
            text = text.replace(f"{self.folder(tests)}{os.sep}", "")
        return text

    def _test_sources(self, tests: TestCode) -> dict[str, str]:
        """Returns the text of each test module that is not the change's in this version."""
        if tests is TestCode.OF_THE_CHANGE:
            return {}
        pairs = ((path, self._sources(path)) for path in self.changed_tests)
        texts = ((path, with_base_helpers(*pair) if tests is TestCode.MERGED else pair[1]) for path, pair in pairs)
        return {path: text for path, text in texts if text}

    def _diff(self, tests: TestCode) -> Diff:
        diff, former = Diff(), {new: old for old, new in self._renamed.items()}
        for path in (path for path in self.reverted if path.endswith(".py") and path not in self._renamed):
            diff.add(path, read_source(self.top / path), read_source(self.old / former.get(path, path)))
        for path, source in self.test_sources(tests).items():
            diff.add(path, read_source(self.top / path), source)
        return diff

    def _find_renamed(self) -> dict[str, str]:
        sources = {path: self._sources(path) for path in self.reverted if path.endswith(".py")}
        added = {path: set(lines_of(new)) - {""} for path, (new, old) in sources.items() if not old}
        renamed = {}
        for path, lines in (
            (path, set(lines_of(old)) - {""}) for path, (_, old) in sources.items() if path not in self.modules
        ):
            shared, best = max(((len(lines & others), new) for new, others in added.items()), default=(0, ""))
            if 2 * shared > len(lines):
                renamed[path] = best
                del added[best]
        return renamed

    def _sources(self, path: str) -> tuple[str, str]:
        return read_source(self.top / path), read_source(self.old / path)

    def _is_changed(self, path: str) -> bool:
        with suppress(OSError):
            return not filecmp.cmp(self.top / path, self.old / path, shallow=False)
        return True
