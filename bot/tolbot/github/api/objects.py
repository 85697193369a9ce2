"""The fields of GitHub's objects that the bot reads. Whatever a server may leave out has a default."""

import re
from datetime import datetime

from msgspec import Struct

BRANCH_EVENTS = "push", "workflow_dispatch", "schedule"


class User(Struct, frozen=True):
    login: str
    type: str = "User"


class Repo(Struct, frozen=True):
    full_name: str = ""
    id: int | None = None
    default_branch: str | None = None


class Branch(Struct, frozen=True):
    """One end of a pull request. `repo` is None once a fork is deleted."""

    sha: str
    ref: str = ""
    repo: Repo | None = None


class Pull(Struct, frozen=True):
    number: int
    head: Branch
    base: Branch
    state: str = "open"
    user: User | None = None
    maintainer_can_modify: bool = False
    draft: bool = False
    # None while GitHub is working it out, and in lists.
    mergeable: bool | None = None

    def opened_by(self, login: str) -> bool:
        return self.user is not None and self.user.login.lower() == login.lower()

    @property
    def from_fork(self) -> bool:
        return not same_repo(self.head.repo, self.base.repo)


class Comment(Struct, frozen=True):
    id: int
    body: str = ""
    user: User | None = None
    created_at: str = ""
    updated_at: str = ""
    html_url: str | None = None
    node_id: str = ""
    issue_url: str = ""

    @property
    def author(self) -> str:
        return self.user.login if self.user else ""

    @property
    def from_person(self) -> bool:
        return self.user is not None and self.user.type != "Bot"


class Issue(Struct, frozen=True):
    number: int
    title: str = ""
    body: str | None = None
    state: str = "open"


class WorkflowRun(Struct, frozen=True):
    id: int
    head_sha: str
    event: str
    path: str = ""
    head_branch: str | None = None
    head_repository: Repo | None = None
    status: str | None = None
    conclusion: str | None = None
    run_attempt: int = 1
    run_started_at: datetime | None = None
    html_url: str | None = None

    @property
    def awaits_approval(self) -> bool:
        return "action_required" in (self.status, self.conclusion)

    @property
    def finished(self) -> bool:
        return self.status == "completed" and not self.awaits_approval

    @property
    def under_way(self) -> bool:
        return not self.finished and not self.awaits_approval

    @property
    def is_branch_run(self) -> bool:
        """Returns whether the run measures a commit of the repository itself, unmerged, and so can serve as a base."""
        return self.event in BRANCH_EVENTS

    def belongs_to(self, workflow_path: str) -> bool:
        """Returns whether the run is one of this workflow's. A run that has no path is taken to be."""
        return self.path.partition("@")[0] in ("", workflow_path)


class WorkflowJob(Struct, frozen=True):
    id: int
    name: str
    status: str
    conclusion: str | None = None
    started_at: datetime | None = None
    runner_name: str | None = None


class RunId(Struct, frozen=True):
    id: int | None = None


class Artifact(Struct, frozen=True):
    id: int
    name: str
    size_in_bytes: int = 0
    created_at: datetime | None = None
    expired: bool = False
    workflow_run: RunId | None = None


class Status(Struct, frozen=True):
    state: str
    context: str
    description: str | None = None
    target_url: str | None = None


class Sha(Struct, frozen=True):
    sha: str


class Blob(Struct, frozen=True):
    """An entry of a tree."""

    path: str
    mode: str
    sha: str
    size: int = 0

    @property
    def is_regular_file(self) -> bool:
        """Returns whether it is a regular file, and not a link, a folder or a submodule."""
        return self.mode in ("100644", "100755")


class ListedCommit(Struct, frozen=True):
    """A commit in a history."""

    sha: str
    parents: tuple[Sha, ...] = ()


class ChangedFile(Struct, frozen=True):
    filename: str
    previous_filename: str | None = None


class CommitComparison(Struct, frozen=True):
    merge_base_commit: Sha
    files: tuple[ChangedFile, ...] = ()


class Commit(Struct, frozen=True):
    sha: str
    tree: Sha
    parents: tuple[Sha, ...] = ()


def same_repo(first: Repo | None, second: Repo | None) -> bool:
    if first is None or second is None:
        return False
    return first.id == second.id if first.id and second.id else first.full_name == second.full_name


def is_sha(text: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text or ""))
