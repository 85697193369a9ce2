"""Finds the files that serve a suite from outside it. `tolbot apply --in-code` reads them for uses of a number."""

import sys
from collections.abc import Iterable
from pathlib import PurePath
from types import ModuleType

import pytest

from tolbot.capture.sites.code_kinds import CodeKinds, is_stdlib_or_pytest


def support_files(code_kinds: CodeKinds, session: pytest.Session, test_files: Iterable[PurePath]) -> list[str]:
    """Returns the files that hold plugins or fixtures, and the helpers whose paths don't show them to be test code.

    Test files and conftest files are left out, as are files outside the project that are not installed.
    """
    plugins = session.config.pluginmanager.get_plugins()
    fixtures = getattr(getattr(session, "_fixturemanager", None), "_arg2fixturedefs", {})
    serving = {plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__ for plugin in plugins}
    serving |= {getattr(fixture.func, "__module__", "") for named in fixtures.values() for fixture in named}
    collected, found = set(map(str, test_files)), set()
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if not isinstance(file, str) or name.partition(".")[0] == "tolbot":
            continue
        if name in serving or (code_kinds.is_helper(file, name) and "test" not in code_kinds.relative(file).lower()):
            path = PurePath(code_kinds.relative(file))
            is_of_the_suite = path.name == "conftest.py" or file in collected
            if not (is_of_the_suite or path.is_absolute() or is_stdlib_or_pytest(file)):
                found.add(path.as_posix())
    return sorted(found)
