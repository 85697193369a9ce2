"""`tolbot merge`."""

import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tolbot.cli import options
from tolbot.model.errors import InputError

if TYPE_CHECKING:
    from tolbot.model.tolerances_merge import Conflict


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
        path, name, now = versions[1], FILE_NAME, ours
    else:
        path = tolerances or options.find_project(None).tolerances
        base, ours, theirs = _stages(path)
        name, now = str(path), files.read_bytes(path, MAX_BYTES) if path.exists() else b""
        as_git_left_it = [b"", *(side.replace(b"\r\n", b"\n") for side in (ours, theirs) if side)]
        if b"<<<<<<<" not in now and now.replace(b"\r\n", b"\n") not in as_git_left_it:
            raise InputError(
                f"{path}: was resolved by hand. Keep that with `git add`, or undo it with `git checkout --merge`."
            )
    # A driver gets an empty base for a file that both sides added.
    merged = merge_tolerances(base or None, ours, theirs, name)
    files.write_atomically(path, (merged.text.replace("\n", "\r\n") if b"\r\n" in now else merged.text).encode())
    if merged.conflicts or merged.tie:
        way = f"All else is merged. Settle this in {name}, then `git add` it."
        options.say([*map(_describe, merged.conflicts), *filter(None, [merged.tie]), way])
        raise typer.Exit(1)
    if not versions:
        _git(path, "add", "--", path.name)
        options.say([f"Merged {path} by entry, and staged it."])


def _stages(path: Path) -> list[bytes | None]:
    """The merge base's version, ours and theirs."""
    rows = (row.split() for row in _git(path, "ls-files", "--unmerged", "--", path.name).splitlines())
    blobs = {int(stage): blob.decode() for _, blob, stage, *_ in rows}
    if not blobs:
        raise InputError(f"{path}: git has no conflict in it. Run this when a merge or a rebase has stopped on it.")
    return [_git(path, "cat-file", "blob", blobs[stage]) if stage in blobs else None for stage in (1, 2, 3)]


def _git(path: Path, *words: str) -> bytes:
    try:
        done = subprocess.run(["git", "--literal-pathspecs", "-C", path.parent, *words], capture_output=True)
    except OSError as error:
        raise InputError(f"git cannot be run: {error.strerror}. Install it, or give BASE OURS THEIRS.") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise InputError(f"{path}: `git {words[0]}` failed ({said}). Run this in the repository that has the conflict.")
    return done.stdout


def _describe(conflict: "Conflict") -> str:
    entry = next(filter(None, conflict))
    ours, theirs = ("removed" if e is None else f"waives {e.waive}" if e.waive else str(e.tolerance) for e in conflict)
    how = (
        f"{ours} on both sides, with another reason or evidence" if ours == theirs else f"ours {ours}; theirs {theirs}"
    )
    return f"Conflict in {', '.join(filter(None, entry.scope))}: {how}."
