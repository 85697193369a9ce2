"""Reads a commit, and how the checkout differs from it, without writing to the checkout or to its index."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tolbot.model.errors import InputError


class Revision(NamedTuple):
    """A commit, with the top folder of the checkout that has it."""

    top: Path
    commit: str

    @classmethod
    def named(cls, name: str) -> "Revision":
        """Resolves the argument of `--against` in the current folder's repository."""
        try:
            top = Path(os.fsdecode(_git(Path.cwd(), "rev-parse", "--show-toplevel")).removesuffix("\n"))
        except OSError as error:
            raise InputError(f"--against {name}: needs git and a checkout, but git says: {error}") from None
        try:
            commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except OSError:
            remedy = "Check the name, or fetch it: a shallow checkout has only the latest commits."
            raise InputError(f"--against {name}: is not a commit of this repository. {remedy}") from None
        return cls(top.resolve(), commit.decode().strip())

    def checkout_files(self) -> list[str]:
        """Returns the checkout's tracked files and submodules, and the untracked files that git doesn't ignore."""
        return self._paths("ls-files", "-z", "--cached", "--others", "--exclude-standard")

    def ignored(self) -> list[str]:
        """Returns the ignored files, with a whole ignored folder as one path."""
        return self._paths("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")

    def files(self) -> list[str]:
        return self._paths("ls-tree", "-z", "-r", "--name-only", self.commit)

    def maybe_changed(self) -> list[str]:
        """Returns the tracked paths that differ from the commit's, and some that were only touched."""
        return self._paths("diff-index", "-z", "--name-only", "--ignore-submodules=dirty", self.commit, "--")

    def extract(self, paths: Iterable[str], folder: Path) -> None:
        """Writes the commit's version of these files under `folder`."""
        variables = {"GIT_INDEX_FILE": f"{folder}.index", "GIT_LFS_SKIP_SMUDGE": "1"}
        _git(self.top, "read-tree", "--no-sparse-checkout", self.commit, variables=variables)
        listed = b"\0".join(map(os.fsencode, paths))
        _git(self.top, "checkout-index", "-z", "--stdin", f"--prefix={folder}/", given=listed, variables=variables)

    def _paths(self, *args: str) -> list[str]:
        return [os.fsdecode(path).rstrip("/") for path in _git(self.top, *args).split(b"\0") if path]


def _git(folder: Path, *args: str, given: bytes = b"", variables: dict[str, str] | None = None) -> bytes:
    """Returns a git command's output. Raises `OSError` with the first line of its message if it fails."""
    command = ["git", "-c", "core.splitIndex=false", *args]
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True, env=os.environ | (variables or {}))
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().partition("\n")[0])
    return done.stdout
