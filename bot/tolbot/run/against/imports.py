"""Finds out how Python reaches the checkout's code outside pytest, as through an editable install or a copy."""

import filecmp
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path, PurePath

# A replay of the base's code still needs this tolbot, also where the checkout is tolbot's own.
TOLBOT = Path(__file__).resolve().parents[2]


def imported_as(top: Path, path: str) -> Iterator[tuple[PurePath, Path]]:
    """Yields each file that Python would import for a path of the checkout, with the folder that its name starts at."""
    parts = PurePath(path).parts
    for index, part in enumerate(parts):
        # A subpackage may only share its name with an installed one, as `ops/triton` does.
        is_nested = any(top.joinpath(*parts[:outer], "__init__.py").exists() for outer in range(1, index + 1))
        for folder in _locations(part.removesuffix(".py")):
            found = folder.parent.joinpath(*parts[index:])
            if found.is_file() and (not is_nested or found.resolve() == top / path):
                yield PurePath(*parts[:index]), found.resolve()


def import_roots(top: Path, modules: Collection[str], changed: Collection[str]) -> list[PurePath]:
    """Returns the checkout's folders to import from, so that neither it nor an installed copy of it is imported."""
    roots = []
    for path in changed:
        copies = imported_as(top, path) if (top / path).is_file() else ()
        roots += [root for root, found in copies if filecmp.cmp(found, top / path, shallow=False)]
    for path in (path for path in modules if path.endswith("__init__.py")):
        roots += [root for root, found in imported_as(top, path) if found == top / path]
    folders = {PurePath(path).parent for path in modules}
    entries = (Path(entry).resolve() for entry in sys.path if os.path.isabs(entry))
    roots += folders.intersection(entry.relative_to(top) for entry in entries if entry.is_relative_to(top))
    return [root for root in dict.fromkeys(roots) if top / root != TOLBOT.parent]


def renamed_packages(top: Path, modules: Collection[str]) -> dict[str, PurePath]:
    """Returns the checkout's packages that are installed under another name than their folder's."""
    names = {name for each in distributions() for name in (each.read_text("top_level.txt") or "").split()}
    places = ((name, place.resolve()) for name in names for place in _locations(name) if place.stem != name)
    inside = ((name, place.relative_to(top)) for name, place in places if place.is_relative_to(top))
    return {name: place for name, place in inside if str(place / "__init__.py") in modules}


@cache
def _locations(name: str) -> list[Path]:
    """Returns the folders of a top-level package, or the file of a top-level module."""
    if not name.isidentifier() or name == TOLBOT.name or name in sys.stdlib_module_names:
        return []
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            return list(map(Path, spec.submodule_search_locations or filter(None, [spec.origin])))
    return []
