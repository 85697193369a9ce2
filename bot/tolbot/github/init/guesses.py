"""Guesses from a project's files and its git repository what the workflows need to know."""

from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from tolbot.github.init.install import load_pyproject, table
from tolbot.github.init.source import ask_git
from tolbot.github.init.workflows import OLDEST_PYTHON
from tolbot.model.errors import InputError

PYTHONS = (OLDEST_PYTHON, "3.12", "3.13", "3.14", "3.15")


def default_branch(root: Path) -> str:
    """Returns the remote's default branch if git knows it, or else main, master or the current branch."""
    if remote := ask_git(str(root), "symbolic-ref", "--short", "refs/remotes/origin/HEAD"):
        return remote.removeprefix("origin/")
    usual = (name for name in ("main", "master") if ask_git(str(root), "rev-parse", "--verify", f"refs/heads/{name}"))
    return next(usual, None) or ask_git(str(root), "symbolic-ref", "--short", "HEAD") or "main"


def python_for(root: Path) -> str:
    """Returns the oldest Python that both tolbot and the project's `requires-python` allow.

    It takes the oldest because torch supports a new Python late.
    """
    wanted = str(table(load_pyproject(root), "project").get("requires-python", ""))
    place = f"{root / 'pyproject.toml'} ([project] requires-python)"
    try:
        allowed = SpecifierSet(wanted)
    except InvalidSpecifier:
        raise InputError(f"{place}: {wanted[:80]!r} is not a range of versions. Correct it.") from None
    for minor in PYTHONS:
        if f"{minor}.99" in allowed:  # setup-python takes the newest patch.
            return minor
        if exact := next((f"{minor}.{patch}" for patch in range(99) if f"{minor}.{patch}" in allowed), None):
            return exact
    raise InputError(f"{place}: allows none of {', '.join(PYTHONS)}, and tolbot runs in the tests' Python. Widen it.")


def imports_triton(root: Path) -> bool:
    """Returns whether the project's code imports Triton. Few declare it, since torch's CUDA builds bring it."""
    pattern = r"^[[:space:]]*(import|from) triton([.,[:space:]]|$)|importorskip\(.triton[^_]"
    return ask_git(str(root), "grep", "--untracked", "-qE", pattern, "--", "*.py", ":!*site-packages/*") is not None
