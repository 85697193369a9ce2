"""Guesses the command that installs a project and the dependencies of its tests. It runs none of the project's code."""

import ast
import configparser
import io
import re
import shlex
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from tolbot.github.init.scaffold import read
from tolbot.model.errors import InputError

_PIP = "python -m pip install --quiet"
# Those for development often bring tools that no test needs, so they are taken only where there are none for tests.
_NAMES = ({"test", "tests", "testing"}, {"dev", "develop", "development"})
_REQUIREMENTS = ("*requirements*.txt", "requirements/*.txt", "test*/*requirements*.txt")
_TORCH = re.compile(r"torch(?![\w.-])", re.IGNORECASE)


class Install(NamedTuple):
    command: str
    # Where the tests' dependencies were found, such as "the extra `test`".
    found: list[str]
    # Files that could not be parsed.
    unread: list[str]


def guess_install(root: Path) -> Install:
    pyproject = load_pyproject(root)
    config, setup, unread = _load_setup(root)
    is_package = bool(pyproject.keys() & {"project", "build-system"}) or (root / "setup.py").is_file()
    all_extras = sorted(set(_extras(pyproject, config, setup))) if is_package else []
    all_files = _requirements_files(root)
    for names in _NAMES:
        extras = [name for name in all_extras if name.lower() in names]
        groups = [name for name in table(pyproject, "dependency-groups") if name.lower() in names]
        files = [file for file, words in all_files.items() if words and words <= names]
        lists = {place: packages for name, place, packages in _tool_lists(pyproject) if name in names and packages}
        if extras or groups or files or lists:
            break
    first = ["pip>=25.1"] if groups else []  # The first with --group.
    arguments = [
        f"--requirement {shlex.quote(file)}" for file, words in all_files.items() if not words or file in files
    ]
    arguments += [f"--group {name}" for name in groups]
    arguments += [shlex.join(packages) for packages in lists.values()]
    own = ["--editable " + shlex.quote(f".[{','.join(extras)}]" if extras else ".")] if is_package else []
    steps = [arguments + own]
    if _imports_torch(setup):
        # An extension has to be built against the torch that will load it, which pip's isolated build can't see.
        # pip builds before it installs, so whatever may pin torch is installed beforehand.
        needed = _packages(table(pyproject, "build-system").get("requires", ["setuptools", "wheel"]))
        first += [text for text in needed if not _TORCH.match(text)]
        first += [text for text in _packages(table(pyproject, "project").get("dependencies")) if _TORCH.match(text)]
        steps = [["--no-build-isolation", *step] for step in (arguments, own) if step]
    commands = [f"{_PIP} {words}" for words in (shlex.join(first), *map(" ".join, steps)) if words]
    found = [*(f"the extra `{name}`" for name in extras), *(f"the group `{name}`" for name in groups), *files, *lists]
    return Install(" && ".join(commands) or 'echo "Nothing to install"', found, unread)


def load_pyproject(root: Path) -> dict[str, Any]:
    """Returns the parsed pyproject.toml, or nothing if there is none. Reading the settings has shown it to be valid."""
    path = root / "pyproject.toml"
    return tomllib.loads(read(path)) if path.is_file() else {}


def table(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Returns the nested table, or an empty one if it is absent or something else."""
    for key in keys:
        document = inner if isinstance(inner := document.get(key), dict) else {}
    return document


def _requirements_files(root: Path) -> dict[str, set[str]]:
    """Returns each requirements file with the other words of its path: `{"test"}` for `requirements/test.txt`."""
    paths = {path for pattern in _REQUIREMENTS for path in root.glob(pattern) if path.is_file()}
    names = sorted(path.relative_to(root).as_posix() for path in paths)
    return {name: set(re.findall(r"[^-_./]+", name.lower())) - {"requirements", "txt"} for name in names}


def _tool_lists(pyproject: dict[str, Any]) -> Iterator[tuple[str, str, list[str]]]:
    """Yields the name, place and packages of each list that uv, Rye or PDM keep where pip doesn't look."""
    for tool in ("uv", "rye"):
        yield "dev", f"a copy of [tool.{tool}]'s", _packages(table(pyproject, "tool", tool).get("dev-dependencies"))
    for name, listed in table(pyproject, "tool", "pdm", "dev-dependencies").items():
        yield name, f"a copy of [tool.pdm]'s `{name}`", _packages(listed)


def _packages(listed: object) -> list[str]:
    """Returns the requirements in a list, without pip's options and whatever else is not one."""
    packages = []
    for text in listed if isinstance(listed, list) else ():
        with suppress(InvalidRequirement):
            packages.append(str(Requirement(str(text))))
    return packages


def _extras(pyproject: dict[str, Any], config: configparser.RawConfigParser, setup: ast.Module) -> Iterator[str]:
    yield from table(pyproject, "project", "optional-dependencies")
    yield from table(pyproject, "tool", "setuptools", "dynamic", "optional-dependencies")
    yield from table(pyproject, "tool", "poetry", "extras")
    yield from config.options("options.extras_require") if config.has_section("options.extras_require") else ()
    for node in ast.walk(setup):
        if isinstance(node, ast.keyword) and node.arg == "extras_require":
            yield from _keys(node.value, setup, set())


def _keys(value: ast.AST, module: ast.Module, seen: set[str]) -> Iterator[str]:
    """Yields the literal keys of the dictionaries in `value`, and in the variables and functions that it names."""
    for node in ast.walk(value):
        if isinstance(node, ast.Dict):
            yield from (str(key.value) for key in node.keys if isinstance(key, ast.Constant))
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Name) and node.id not in seen:
            seen.add(node.id)
            for other in ast.walk(module):
                match other:
                    case (
                        ast.Assign(targets=[ast.Name(name)])
                        | ast.AnnAssign(target=ast.Name(name))
                        | ast.FunctionDef(name=name)
                    ) if name == node.id:
                        yield from _keys(other, module, seen)
                    case ast.Subscript(ast.Name(name), ast.Constant(str(key)), ast.Store()) if name == node.id:
                        yield key


def _load_setup(root: Path) -> tuple[configparser.RawConfigParser, ast.Module, list[str]]:
    """Returns setup.cfg, setup.py, and the names of those that can't be parsed, which count as empty."""
    config, setup, unread = configparser.RawConfigParser(strict=False), ast.Module([], []), []
    if (root / "setup.cfg").is_file():
        try:
            config.read_file(io.StringIO(read(root / "setup.cfg"), newline=None))
        except (InputError, configparser.Error):
            config.clear()
            unread.append("setup.cfg")
    if (root / "setup.py").is_file():
        try:
            with warnings.catch_warnings(action="ignore"):  # Of invalid escapes.
                setup = ast.parse(read(root / "setup.py"))
        except (InputError, SyntaxError, ValueError, RecursionError, MemoryError):
            unread.append("setup.py")
    return config, setup, unread


def _imports_torch(setup: ast.Module) -> bool:
    names = [node.module or "" for node in setup.body if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in setup.body if isinstance(node, ast.Import) for alias in node.names]
    return any(name.partition(".")[0] == "torch" for name in names)
