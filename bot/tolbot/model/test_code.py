"""Tells test code from the project's own by its path and its module's name."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePath

_TEST_FOLDER = re.compile(r"_?(unit_?)?(tests?|testing)(_?(utils?|helpers?))?")
_TEST_MODULE = re.compile(r"conftest|_?tests?(_.*|utils?|helpers?|case)?|.*_tests?|_?testing(_.*)?")
# Counts only beside the tests: inside a package, a module of this name is the library's.
_HELPER_MODULE = re.compile(r"(.*_)?(helpers?|asserts?|assertions?)")


def is_named_in_helpers(path: PurePath, module: str, helpers: Sequence[str]) -> bool:
    """Returns whether the `helpers` setting names the module, the file or a folder above it."""
    for helper in helpers:
        within = helper.replace("\\", "/").removeprefix("./").rstrip("/")
        if f"{module}.".startswith(f"{helper}.") or any(fnmatch(str(p), within) for p in (path, *path.parents)):
            return True
    return False


def is_named_like_test_code(stem: str, folders: Sequence[str], module: str) -> bool:
    if _TEST_MODULE.fullmatch(stem) or any(map(_TEST_FOLDER.fullmatch, folders)):
        return True
    return "." not in module and _HELPER_MODULE.fullmatch(stem) is not None
