"""Finds where the workflows install tolbot from. It isn't on PyPI, so that is a repository at a commit."""

import json
import re
import subprocess
from importlib import metadata
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from tolbot.model.errors import InputError

# In place of a repository: the workflows install tolbot from their own checkout.
HERE = "."
_GITHUB = re.compile(r"(?:https://github\.com/|(?:ssh://)?git@github\.com[:/])?([\w-]+/[\w.-]+?)(?:\.git)?/?", re.ASCII)
_HTTPS = re.compile(r"https://[\w.:-]+/[\w./~%+-]+", re.ASCII)


class Source(NamedTuple):
    """tolbot's repository and commit. Both are None if unknown, and the workflows then read an Actions variable."""

    repository: str | None = None
    commit: str | None = None

    @property
    def is_here(self) -> bool:
        return self.repository == HERE

    @property
    def action(self) -> str | None:
        """Returns `OWNER/NAME@COMMIT` for a step's `uses`, or None if the repository is not on GitHub."""
        found = _GITHUB.fullmatch(self.repository or "")
        return found and f"{found[1]}@{self.commit}"


def find_source(repository: str | None, commit: str | None) -> Source:
    """Returns the source that the options give, completed from how this copy was installed."""
    if repository == HERE:
        return Source(HERE)
    if repository and not _reachable(repository):
        raise InputError(f"--repository: {repository!r} is not OWNER/NAME or an https address without a password.")
    if commit and not re.fullmatch(r"[0-9a-f]{40}", commit):
        raise InputError(f"--commit: {commit!r} is not a full commit hash. Give all 40 digits, from `git rev-parse`.")
    installed = Source() if repository and commit else _installed()[0]
    source = Source(repository or installed.repository, commit or installed.commit)
    if source.repository and source.commit:
        return source
    if repository or commit:
        absent = "--commit" if repository else "--repository"
        raise InputError(f"{absent}: is needed too, since this copy of tolbot doesn't know its own.")
    return Source()


def is_pushed(source: Source) -> bool | None:
    """Returns whether the repository is known to have the commit, without asking it. None means that nothing tells.

    A clone tells by its remote-tracking branches, which are as old as its last fetch or push.
    """
    installed, clone = _installed()
    if clone is None:
        return True if installed.commit == source.commit and _is_same(installed.repository, source) else None
    names = (ask_git(clone, "remote") or "").split()
    branches = [f"refs/remotes/{name}" for name in names if _is_same(_remote(clone, name), source)]
    # git fails on a commit that the clone lacks.
    found = ask_git(clone, "for-each-ref", f"--contains={source.commit}", *branches) if branches else None
    return None if found is None else bool(found)


def _is_same(repository: str | None, source: Source) -> bool:
    """Returns whether an address names the source's repository, in any of the spellings that GitHub takes."""
    action = source._replace(repository=repository).action
    return repository == source.repository or bool(action and action.lower() == (source.action or "").lower())


def _installed() -> tuple[Source, str | None]:
    """Returns the repository and commit that this copy was installed from, as far as they are known, and any clone."""
    try:
        direct_url = json.loads(metadata.distribution("tolbot").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        return Source(), None
    url, commit = direct_url.get("url", ""), direct_url.get("vcs_info", {}).get("commit_id")
    if not url.startswith("file:") or "archive_info" in direct_url:
        return Source(_address(url), commit), None
    clone = url2pathname(urlsplit(url).path)
    # Anything but an empty prefix means that it is no clone of tolbot, though it may lie inside another clone.
    if ask_git(clone, "rev-parse", "--show-prefix") != "":
        return Source(), None
    return Source(_remote(clone, "origin"), commit or ask_git(clone, "rev-parse", "HEAD")), clone


def _remote(clone: str, name: str) -> str | None:
    return _address(ask_git(clone, "remote", "get-url", name) or "")


def _address(url: str) -> str | None:
    """Returns the URL without its credentials, or None if a workflow could not install from it."""
    url = re.sub(r"^https://[^/]*@", "https://", url)
    return url if ":" in url and _reachable(url) else None


def _reachable(repository: str) -> bool:
    """Returns whether a workflow could install from this address: it is on GitHub, or https without a password."""
    return bool(_GITHUB.fullmatch(repository) or _HTTPS.fullmatch(repository))


def ask_git(folder: str, *arguments: str) -> str | None:
    """Runs git in `folder`, and returns its output, or None if it fails."""
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
