"""Lays a version of the base's code out in a folder of its own, so that pytest can run there."""

import os
import shutil
import sys
from importlib.util import cache_from_source
from pathlib import Path, PurePath

from msgspec.structs import replace

from tolbot.protocol.job import Job
from tolbot.run.against.base_code import BaseCode, TestCode
from tolbot.run.against.imports import import_roots, renamed_packages
from tolbot.run.against.statements import read_source
from tolbot.run.against.test_files import with_optional_imports

_CACHES = "__pycache__", ".pytest_cache"
# A larger file is linked. A smaller one is copied, so that a test which rewrites it leaves the checkout alone.
_LARGEST_COPY = 1 << 20


def lay_out(code: BaseCode, tests: TestCode, job: Job) -> Job:
    """Writes the version's files, and returns the job that runs the tests there."""
    top, folder = code.top, code.folder(tests)
    _copy_files(code, folder, set() if tests is TestCode.OF_THE_CHANGE else code.added_data)
    for path in code.changed_tests:
        source = code.test_sources(tests).get(path) or read_source(top / path)
        _cleared(folder, path).write_text(with_optional_imports(source, read_source(code.old / path)), "utf-8")
    links = folder.with_name(f"{folder.name}.links")
    for name, package in renamed_packages(top, code.modules).items():
        _cleared(links, name).symlink_to(folder / package)
    roots = [str(folder / root) for root in import_roots(top, code.modules, code.reverted)]
    args = [
        str(folder) if each == str(top) else each.replace(f"{top}{os.sep}", f"{folder}{os.sep}") for each in job.args
    ]
    cwd = folder / Path.cwd().resolve().relative_to(top)
    cwd.mkdir(parents=True, exist_ok=True)
    return replace(job, args=args, cwd=str(cwd), import_paths=[*roots, str(links)])


def _copy_files(code: BaseCode, folder: Path, left_out: set[str]) -> None:
    changed = {*code.reverted, *code.changed_tests, *left_out}
    for path in (path for path in code.present if path not in changed):
        _copy(code.top, folder, path)
        # Compiling a large project again takes seconds.
        if path in code.modules and not sys.pycache_prefix and (code.top / cache_from_source(path)).exists():
            _copy(code.top, folder, cache_from_source(path))
    for path in (*code.reverted, *code.removed_helpers):
        if os.path.lexists(code.old / path):
            _copy(code.old, folder, path)
    # What a build or a download has put there.
    for path in sorted(code.revision.ignored(), reverse=True):
        if not os.path.lexists(folder / path) and PurePath(path).name not in _CACHES:
            _copy(code.top, folder, path)


def _copy(origin: Path, folder: Path, path: str) -> None:
    source = origin / path
    if source.is_symlink() or (source.is_file() and (path.endswith(".py") or source.stat().st_size <= _LARGEST_COPY)):
        shutil.copy2(source, _cleared(folder, path), follow_symlinks=False)
    else:
        _cleared(folder, path).symlink_to(source)


def _cleared(folder: Path, path: str) -> Path:
    """Returns a path in the folder, with its parents made and nothing at it. It never follows a link out of there."""
    target = folder / path
    if not target.parent.resolve().is_relative_to(folder):
        raise OSError(f"{target.parent.name} is a link in the change, and a folder on the base")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    return target
