"""`tolbot merge`: merges tolerances.json by entry, after a git conflict or as a merge driver."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tolbot.cli import options
from tolbot.model.errors import InputError

if TYPE_CHECKING:
    from tolbot.model.tolerances_merge import Conflict

_CONFLICT = re.compile(rb"(?ms)^<{7}[^\n]*\n(.*?)(?:^\|{7}.*?)?^={7,}\n(.*?)^>{7}[^\n]*\n")


def merge(
    versions: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[BASE OURS THEIRS]", help="As a merge driver: git's %O %A %B. OURS gets the result."),
    ] = None,
    tolerances: options.TolerancesOption = None,
) -> None:
    """Resolve a conflicted tolerances.json by entry. Exits with 1 if a scope changed on both sides."""
    from tolbot.model import files
    from tolbot.model.tolerances import FILE_NAME
    from tolbot.model.tolerances_file import MAX_BYTES
    from tolbot.model.tolerances_merge import merge_tolerances

    base: bytes | None
    ours: bytes | None
    theirs: bytes | None
    if versions:
        if len(versions) != 3 or tolerances:
            raise InputError("give three files, BASE OURS THEIRS, and no option; or give no file during a git merge.")
        base, ours, theirs = (files.read_bytes(version, MAX_BYTES) for version in versions)
        path, name, current = versions[1], FILE_NAME, ours
    else:
        path = tolerances or options.find_project(None).tolerances
        base, ours, theirs = _stages(path)
        name, current = str(path), files.read_bytes(path, MAX_BYTES) if path.exists() else b""
    # A driver gets an empty base for a file that both sides added.
    merged = merge_tolerances(base or None, ours, theirs, name)
    if not versions and _resolutions(current) not in _unedited_versions(path, base, ours, theirs, merged.text.encode()):
        done, finish = ("edited", "Finish that, then") if b"<<<<<<<" in current else ("resolved", "Keep that with")
        undo = f"git checkout --merge -- {path}"
        raise InputError(f"{path}: was {done} by hand. {finish} `git add`, or undo it with `{undo}`.")
    files.write_atomically(path, (merged.text.replace("\n", "\r\n") if b"\r\n" in current else merged.text).encode())
    if merged.conflicts or merged.tie:
        next_step = f"Everything else is merged. Resolve this in {name}, then `git add` it."
        options.print_lines([*map(_describe, merged.conflicts), *filter(None, [merged.tie]), next_step])
        raise typer.Exit(1)
    if not versions:
        _git(path, "add", "--", path.name)
        options.print_lines([f"Merged {path} by entry, and staged it."])


def _stages(path: Path) -> list[bytes | None]:
    """Returns the merge base's version of the file, ours and theirs, from git's index."""
    rows = (row.split() for row in _git(path, "ls-files", "--unmerged", "--", path.name).splitlines())
    blobs = {int(stage): blob.decode() for _, blob, stage, *_ in rows}
    if not blobs:
        raise InputError(f"{path}: git has no conflict in it. Run this when a merge or a rebase has stopped on it.")
    return [_git(path, "cat-file", "blob", blobs[stage]) if stage in blobs else None for stage in (1, 2, 3)]


def _unedited_versions(
    path: Path, base: bytes | None, ours: bytes | None, theirs: bytes | None, merged: bytes
) -> Iterator[tuple[bytes, ...]]:
    """Yields both resolutions of each text that git, or this command, may have left in the file.

    A file that matches none of them was edited by hand.
    """
    yield from map(_resolutions, (b"", ours or b"", theirs or b"", merged))
    with suppress(InputError):  # Only git's default strategy records this.
        yield _resolutions(_git(path, "cat-file", "blob", f"AUTO_MERGE:./{path.name}"))
    with suppress(InputError), tempfile.TemporaryDirectory() as folder:
        names = [os.path.join(folder, name) for name in ("ours", "base", "theirs")]
        for name, data in zip(names, (ours, base, theirs), strict=True):
            Path(name).write_bytes(data or b"")
        yield tuple(_resolutions(_git(path, "merge-file", "-p", side, *names))[0] for side in ("--ours", "--theirs"))


def _resolutions(text: bytes) -> tuple[bytes, ...]:
    """Returns the text with every conflict resolved as ours, and as theirs. Labels and conflict styles drop out."""
    return tuple(_CONFLICT.sub(side, text.replace(b"\r\n", b"\n")) for side in (rb"\1", rb"\2"))


def _git(path: Path, *words: str) -> bytes:
    try:
        done = subprocess.run(["git", "--literal-pathspecs", "-C", path.parent, *words], capture_output=True)
    except OSError as error:
        raise InputError(f"git cannot be run: {error.strerror}. Install it, or give BASE OURS THEIRS.") from None
    if done.returncode:
        stderr = done.stderr.decode(errors="replace").strip()
        raise InputError(
            f"{path}: `git {words[0]}` failed ({stderr}). Run this in the repository that has the conflict."
        )
    return done.stdout


def _describe(conflict: "Conflict") -> str:
    entry = next(filter(None, conflict))
    ours, theirs = ("removed" if e is None else f"waives {e.waive}" if e.waive else str(e.tolerance) for e in conflict)
    how = (
        f"{ours} on both sides, with another reason or evidence" if ours == theirs else f"ours {ours}; theirs {theirs}"
    )
    return f"Conflict in {', '.join(filter(None, entry.scope))}: {how}."
