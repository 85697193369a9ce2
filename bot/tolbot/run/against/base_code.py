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
_PROSE = ".md", ".rst"
_TOLBOT = Path(__file__).resolve().parents[2]
_CACHES = "__pycache__", ".pytest_cache"
# A larger file is linked. A smaller one is copied, so that a test which rewrites it leaves the checkout alone.
_LARGEST_COPY = 1 << 20


class NotComparableError(Exception):
    """The base's code can't be run. The message is a clause that says why."""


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
        environment = f"{os.path.relpath(sys.prefix, self.top)}{os.sep}"
        listed = (path for path in revision.checkout_files() if not path.startswith(environment))
        self._present = [path for path in listed if os.path.lexists(self.top / path)]
        self._old = self._scratch / "base-files"
        in_base, maybe_changed = set(revision.files()), set(revision.maybe_changed())
        revision.extract(maybe_changed & in_base, self._old)
        added = {path for path in self._present if path not in in_base and path.endswith(".py")}
        changed = sorted(path for path in (maybe_changed & in_base) | added if not self._is_unchanged(path))
        # Paths whose version in the base's code is not the checkout's.
        self._reverted = [path for path in changed if not self.is_test_code(path)]
        compiled = (path for path in maybe_changed if PurePath(path).suffix in _COMPILED or (self.top / path).is_dir())
        if built := next((path for path in sorted(compiled) if not self._is_unchanged(path)), None):
            raise NotComparableError(f"{built} has changed, and the base's build of it is not here")
        self._merged: dict[str, str] = {}
        # The lines of test files that are the change's in every version, by real path.
        self.new_test_lines: dict[str, set[int]] = {}
        self.diff = Diff()
        for path in (path for path in self._reverted if path.endswith(".py")):
            self.diff.add(path, read_source(self.top / path), read_source(self._old / path))
        self._project_statements = len(self.diff.statements)
        for path in (path for path in changed if path.endswith(".py") and path not in self._reverted):
            self._merge_test_file(path)
        self.versions = 2 if self._merged and self._reverted else 1
        self._imported_from = {path: found for path in self._reverted if (found := _imported_from(self.top, path))}

    def has(self, version: int, statement: int) -> bool:
        """Returns whether a changed statement differs between the checkout and this version."""
        return version == 0 or statement < self._project_statements

    def shown(self, file: str) -> str:
        """Returns a path as reports give it: from pytest's root folder, or from an installed package's name on."""
        for version in range(self.versions):
            file = file.replace(str(self.folder(version)), str(self.top))
        _, is_installed, inside = file.rpartition("-packages/")
        return inside if is_installed else os.path.relpath(self.top / file, self.root)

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
        changed = {file for file, path in self.places(None).items() if version == 0 or path in self._reverted}
        # Any module of the checkout may read a changed data file beside it.
        reads_data = any(not path.endswith((".py", *_PROSE)) for path in self._reverted)
        modules = (self.top / path for path in self._present if reads_data and path.endswith(".py"))
        return changed | {str(module) for module in modules if not module.is_relative_to(_TOLBOT)}

    def job(self, job: Job, version: int) -> Job:
        """Lays a version out, and returns the job that runs the tests there."""
        folder = self.folder(version)
        self._lay_out(folder)
        for path, source in self._merged.items() if version == 0 else ():
            self._clear(folder / path).write_text(source, encoding="utf-8")
        # An editable install, or an installed copy, would still give the change's code.
        roots = [str(folder / root) for root in self._import_roots()]
        args = [argument.replace(f"{self.top}{os.sep}", f"{folder}{os.sep}") for argument in job.args]
        args = [str(folder) if argument == str(self.top) else argument for argument in args]
        cwd = folder / Path.cwd().resolve().relative_to(self.top)
        cwd.mkdir(parents=True, exist_ok=True)
        return replace(job, args=args, cwd=str(cwd), import_paths=roots)

    def _import_roots(self) -> list[PurePath]:
        """Returns the repository's folders whose packages or modules Python finds outside pytest."""
        entries = (Path(entry).resolve() for entry in sys.path if os.path.isabs(entry))
        folders = {PurePath(path).parent for path in self._present if path.endswith(".py")}
        on_the_path = (entry.relative_to(self.top) for entry in entries if entry.is_relative_to(self.top))
        packages = (_imported_from(self.top, path) for path in self._present if path.endswith("/__init__.py"))
        roots = [
            *(root for root, _ in self._imported_from.values()),
            *(
                root
                for root, found in filter(None, packages)
                if found.is_relative_to(self.top) and "-packages" not in str(found)
            ),
            *(entry for entry in on_the_path if entry in folders),
        ]
        return list(dict.fromkeys(root for root in roots if root is not None and self.top / root != _TOLBOT.parent))

    def _lay_out(self, folder: Path) -> None:
        reverted = set(self._reverted)
        for path in self._present:
            if path not in reverted:
                self._copy(self.top / path, folder / path)
                # Compiling a large project again takes seconds.
                is_a_module = path.endswith(".py") and path not in self._merged and not sys.pycache_prefix
                if is_a_module and (self.top / (bytecode := cache_from_source(path))).exists():
                    self._copy(self.top / bytecode, folder / bytecode)
        for path in reverted:
            if os.path.lexists(self._old / path):
                self._copy(self._old / path, folder / path)
        # What a build or a download has put there.
        for path in sorted(self._revision.ignored(), reverse=True):
            if not os.path.lexists(folder / path) and PurePath(path).name not in _CACHES:
                self._copy(self.top / path, folder / path)

    def _copy(self, source: Path, target: Path) -> None:
        is_small = source.is_file() and (source.suffix == ".py" or source.stat().st_size <= _LARGEST_COPY)
        if is_small or source.is_symlink():
            shutil.copy2(source, self._clear(target), follow_symlinks=False)
        else:
            self._clear(target).symlink_to(source)

    def _clear(self, path: Path) -> Path:
        """Makes the path's folder, and removes what is at the path. It never follows a link out of the copy."""
        if not path.parent.resolve().is_relative_to(self._scratch):
            raise OSError(f"{path.parent.name} is a link in the change, and a folder on the base")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path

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

    def is_test_code(self, path: str) -> bool:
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
