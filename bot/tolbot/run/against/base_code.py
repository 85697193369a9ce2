"""Lays the base's code out in a folder of its own, with the change's tests, so that pytest can run there."""

import filecmp
import os
import shutil
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import cache_from_source, find_spec
from pathlib import Path, PurePath

from msgspec.structs import replace

from tolbot.model.test_code import is_named_in_helpers, is_named_like_test_code
from tolbot.model.tolerances import FILE_NAME
from tolbot.protocol.job import Job
from tolbot.run.against.git import Revision
from tolbot.run.against.statements import Diff, read_source
from tolbot.run.against.test_files import only_in_the_change, with_base_helpers

_COMPILED = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".pxd", ".rs", ".so"}
# They set up the tests, so the change's are used.
_SETTINGS = {"pyproject.toml", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini", "setup.cfg", FILE_NAME}
# A larger file is linked. A smaller one is copied, so that a test which rewrites it leaves the checkout alone.
_LARGEST_COPY = 1 << 20


class BaseCode:
    """The base's code, in up to two versions.

    Both have the change's test functions. The first has the base's helpers and kernels from test files too. The second
    has the change's, and is for a test that can't run in the first, or gets other inputs there.
    """

    def __init__(
        self, revision: Revision, root: Path, test_files: Collection[str], helpers: Sequence[str], scratch: Path
    ) -> None:
        """Compares the checkout with the commit. `root` is pytest's root folder, and `test_files` are under it."""
        self.commit, self.top, self.root = revision.commit, revision.top, root.resolve()
        self._revision, self._scratch, self._helpers = revision, scratch.resolve(), helpers
        self._test_files = {self.root / file for file in test_files}
        self._present = [path for path in revision.checkout_files() if os.path.lexists(self.top / path)]
        self._old = self._scratch / "base-files"
        in_base, maybe_changed = set(revision.files()), set(revision.maybe_changed())
        revision.extract(maybe_changed & in_base, self._old)
        added = {path for path in self._present if path not in in_base and self._is_a_module(path)}
        changed = sorted(path for path in (maybe_changed & in_base) | added if not self._is_unchanged(path))
        # Paths whose version in the base's code is not the checkout's.
        self._reverted = [path for path in changed if not self._is_test_code(path)]
        compiled = (path for path in maybe_changed if PurePath(path).suffix in _COMPILED or (self.top / path).is_dir())
        # A changed file that can't be swapped without a build.
        self.needs_a_build = next((path for path in sorted(compiled) if not self._is_unchanged(path)), None)
        self._merged: dict[str, str] = {}
        # The lines of test files that are the change's in every version, by real path.
        self.new_test_lines: dict[str, set[int]] = {}
        self.diff = Diff()
        for path in filter(self._is_a_module, self._reverted):
            self.diff.add(path, read_source(self.top / path), read_source(self._old / path))
        self._project_statements = len(self.diff.statements)
        for path in (path for path in changed if self._is_a_module(path) and path not in self._reverted):
            self._merge_test_file(path)
        self.versions = 2 if self._merged and self._reverted else 1
        self._imported_from = {path: found for path in self._reverted if (found := _imported_from(self.top, path))}

    def has(self, version: int, statement: int) -> bool:
        """Returns whether a changed statement differs between the checkout and this version."""
        return version == 0 or statement < self._project_statements

    def is_test_file(self, file: str) -> bool:
        return Path(file).is_relative_to(self.top) and self._is_test_code(os.path.relpath(file, self.top))

    def folder(self, version: int) -> Path:
        return self._scratch / f"base-{version}" / self.top.name

    def places(self, version: int | None) -> dict[str, str]:
        """Maps the real path of each changed module to its path in the repository, in a version or in the checkout."""
        paths = [*self._reverted, *self._merged]
        found = {str((self.top if version is None else self.folder(version)) / path): path for path in paths}
        installed = ((str(copy), path) for path, (_, copy) in self._imported_from.items() if version is None)
        return found | dict(installed)

    def changed_modules(self, version: int) -> set[str]:
        """Returns the real paths that would give a process the change's code in place of this version's."""
        return {file for file, path in self.places(None).items() if version == 0 or path in self._reverted}

    def job(self, job: Job, version: int) -> Job:
        """Lays a version out, and returns the job that runs the tests there."""
        folder = self.folder(version)
        self._lay_out(folder)
        for path, source in self._merged.items() if version == 0 else ():
            _clear(folder / path).write_text(source, encoding="utf-8")
        # An editable install, or an installed copy, would still give the change's code.
        roots = dict.fromkeys(str(folder / root) for root, _ in self._imported_from.values() if root is not None)
        args = [argument.replace(f"{self.top}{os.sep}", f"{folder}{os.sep}") for argument in job.args]
        args = [str(folder) if argument == str(self.top) else argument for argument in args]
        cwd = folder / Path.cwd().resolve().relative_to(self.top)
        cwd.mkdir(parents=True, exist_ok=True)
        return replace(job, args=args, cwd=str(cwd), import_paths=list(roots))

    def _lay_out(self, folder: Path) -> None:
        reverted = set(self._reverted)
        for path in self._present:
            if path not in reverted and not self._is_in_the_environment(path):
                _copy(self.top / path, folder / path)
                # Compiling a large project again takes seconds.
                if path.endswith(".py") and path not in self._merged and (self.top / cache_from_source(path)).exists():
                    _copy(self.top / cache_from_source(path), folder / cache_from_source(path))
        for path in reverted:
            if os.path.lexists(self._old / path):
                _copy(self._old / path, folder / path)
        # What a build or a download has put there.
        for path in sorted(self._revision.ignored(), reverse=True):
            if not os.path.lexists(folder / path) and "cache" not in PurePath(path).name:
                _copy(self.top / path, folder / path)

    def _merge_test_file(self, path: str) -> None:
        new, old = read_source(self.top / path), read_source(self._old / path)
        self.new_test_lines[str(self.top / path)] = only_in_the_change(new, old)
        if merged := with_base_helpers(new, old):
            self._merged[path] = merged
            self.diff.add(path, new, merged)

    def _is_unchanged(self, path: str) -> bool:
        with suppress(OSError):
            return filecmp.cmp(self.top / path, self._old / path, shallow=False)
        return False

    def _is_a_module(self, path: str) -> bool:
        return path.endswith(".py") and not self._is_in_the_environment(path)

    def _is_in_the_environment(self, path: str) -> bool:
        return (
            Path(sys.prefix) != self.top
            and f"{self.top}{os.sep}{path}".startswith(f"{sys.prefix}{os.sep}")
            and (Path(sys.prefix).is_relative_to(self.top))
        )

    def _is_test_code(self, path: str) -> bool:
        """Returns whether a file is a test, or belongs to the tests: a helper, their data or their settings."""
        if self.top / path in self._test_files or PurePath(path).name in _SETTINGS:
            return True
        inside = PurePath(os.path.relpath(self.top / path, self.root))
        module = ".".join(inside.with_suffix("").parts)
        named = is_named_like_test_code(inside.stem, inside.parts[:-1], module)
        return named or is_named_in_helpers(inside, module, self._helpers)


def _imported_from(top: Path, path: str) -> tuple[PurePath | None, Path] | None:
    """Looks for the file where Python would import it from, outside pytest.

    Returns the folder of the repository to import from instead, unless the installed file is another, and its path.
    """
    parts = PurePath(path).parts
    for index, part in enumerate(parts):
        for folder in _folders_with(part.removesuffix(".py")):
            if (found := folder.joinpath(*parts[index:])).is_file():
                is_same = (top / path).is_file() and filecmp.cmp(found, top / path, shallow=False)
                return PurePath(*parts[:index]) if is_same else None, found.resolve()
    return None


@cache
def _folders_with(name: str) -> list[Path]:
    """Returns the folders from which a top-level package or module would be imported."""
    if not name.isidentifier() or name == "tolbot" or name in sys.stdlib_module_names:
        return []
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            return [Path(place).parent for place in spec.submodule_search_locations or filter(None, [spec.origin])]
    return []


def _copy(source: Path, target: Path) -> None:
    if source.is_symlink() or (source.is_file() and (source.suffix == ".py" or source.stat().st_size <= _LARGEST_COPY)):
        shutil.copy2(source, _clear(target), follow_symlinks=False)
    else:
        _clear(target).symlink_to(source)


def _clear(path: Path) -> Path:
    """Makes the path's folder, and removes what it holds there, which may be a link into the checkout."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path
