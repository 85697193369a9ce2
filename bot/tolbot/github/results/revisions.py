"""Reads the repository's settings and tolerances at a commit."""

from collections.abc import Sequence
from typing import NamedTuple

from tolbot.github.api.client import Client
from tolbot.github.api.connection import ApiError
from tolbot.github.api.objects import Pull, is_sha
from tolbot.model import settings, tolerances_file
from tolbot.model.errors import InputError
from tolbot.model.results import Results
from tolbot.model.settings import Settings
from tolbot.model.tolerances import FILE_NAME, Tolerances


class BaseCommits(NamedTuple):
    """The commit at which a branch left its base, and the base's commit that its run was merged with."""

    fork_point: str
    base: str


def settings_at(client: Client, ref: str) -> tuple[Settings, str | None]:
    """Returns the settings at `ref` and None, or the defaults and the error if pyproject.toml is malformed."""
    try:
        return settings.parse_settings(client.file("pyproject.toml", ref, settings.MAX_BYTES) or b""), None
    except ApiError:
        raise
    except InputError as error:
        return Settings(), str(error)


def tolerances_at(client: Client, commit: str) -> tuple[Tolerances, str | None]:
    """Returns the tolerances at `commit` and None, or no entries and the error if the file is malformed."""
    try:
        data = client.file(FILE_NAME, commit, tolerances_file.MAX_BYTES)
        return Tolerances() if data is None else tolerances_file.parse_tolerances(data), None
    except ApiError:
        raise
    except InputError as error:
        return Tolerances(), str(error)


def with_branch_changes(base: Tolerances, fork_point: Tolerances, head: Tolerances) -> Tolerances:
    """Returns `base` with the changes that the branch made between `fork_point` and `head`.

    An entry that the base gained meanwhile is kept, since the branch did not remove it.
    """
    before, kept = {entry.key: entry for entry in fork_point}, {entry.key for entry in head}
    changed = [entry for entry in head if before.get(entry.key) != entry]
    return base.with_changes(put=changed, drop=[entry for entry in fork_point if entry.key not in kept])


def find_base_commits(client: Client, pull: Pull, measured: str, runs: Sequence[Results]) -> BaseCommits:
    """Finds the pull request's fork point, and the base commit that the run of commit `measured` was merged with.

    Results name the merge commit that they ran on. They could be forged, so its first parent counts only if the base
    branch contains it. Otherwise the fork point serves as the base.
    """
    branch = pull.base.ref or pull.base.sha
    fork_point = client.merge_base(branch, pull.head.sha) or pull.base.sha
    claimed = next((r.run.commit for r in runs if is_sha(r.run.commit)), None)
    commit = client.commit(claimed) if claimed and claimed != measured else None
    match [parent.sha for parent in commit.parents] if commit else []:
        case [base, head] if head == measured and base != fork_point:
            if client.merge_base(branch, base) == base and client.merge_base(fork_point, base) == fork_point:
                return BaseCommits(fork_point, base)
    return BaseCommits(fork_point, fork_point)
