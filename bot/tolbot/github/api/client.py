"""The client for one repository on GitHub, with every request that the bot makes."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, lru_cache
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from github import Auth

from tolbot.github.api.connection import PAGE, TRIES, ApiError, Connection
from tolbot.github.api.names import ProjectNames, WorkflowKind
from tolbot.github.api.objects import (
    Artifact,
    Blob,
    Comment,
    Commit,
    CommitComparison,
    Issue,
    ListedCommit,
    Pull,
    Repo,
    Status,
    User,
    WorkflowJob,
    WorkflowRun,
    is_sha,
)
from tolbot.model.errors import InputError

ACTIONS_BOT = "github-actions[bot]"
_LAST_EDITED_QUERY = "query($ids: [ID!]!) { nodes(ids: $ids) { ... on IssueComment { lastEditedAt } } }"
T = TypeVar("T")


class Client:
    def __init__(self, connection: Connection, name: str, project: ProjectNames) -> None:
        self.name, self.project = name, project
        self._connection = connection
        self._root = f"/repos/{name}"
        # Runs that were fetched by ID, which a list of runs may not show yet.
        self._fetched_runs: dict[int, WorkflowRun] = {}
        # These are cached, since they can't change or needn't be asked twice in one job.
        self.commit, self.permission = cache(self._commit), cache(self._permission)
        self.tree = cache(self._tree)
        self._file_at = lru_cache(16)(self._file)

    @classmethod
    def with_token(cls, api_url: str, name: str, token: str, project: ProjectNames) -> "Client":
        return cls(Connection(api_url, Auth.Token(token)), name, project)

    @property
    def requests_sent(self) -> int:
        """Returns the number of requests so far."""
        return self._connection.requests_sent

    def as_app(self, app_id: str, private_key: str) -> "Client":
        """Returns a client for the same repository that acts as a GitHub App's installation."""
        auth = Auth.AppAuth(app_id, private_key)
        try:
            auth.create_jwt()
        except Exception:  # PyJWT and cryptography raise several unrelated types.
            raise InputError("TOLBOT_APP_PRIVATE_KEY: is not a private key. Store the App's whole .pem file.") from None
        app = Connection(self._connection.api_url, auth)
        installation = app.send("GET", f"{self._root}/installation")["id"]
        wanted = {"permissions": {"actions": "write", "contents": "write"}, "repositories": [self.name.split("/")[1]]}
        token = app.send("POST", f"/app/installations/{installation}/access_tokens", wanted)["token"]
        return Client.with_token(self._connection.api_url, self.name, token, self.project)

    def for_repository(self, name: str) -> "Client":
        """Returns a client for another repository, such as a fork, on the same connection."""
        return Client(self._connection, name, self.project)

    @cached_property
    def login(self) -> str:
        """Returns the token's user.

        GitHub refuses to say for an installation's token, such as GITHUB_TOKEN, so that is taken to be the Actions bot.
        """
        try:
            return _convert(self._connection.send("GET", "/user"), User).login
        except ApiError as error:
            if not error.refused:
                raise
            return ACTIONS_BOT

    @cached_property
    def repo(self) -> Repo:
        return self._get("", Repo)

    def pull(self, number: int) -> Pull:
        return self._get(f"/pulls/{number}", Pull)

    def open_pulls(self, **query: str) -> Iterator[Pull]:
        return self._list("/pulls", Pull, state="open", sort="updated", direction="desc", **query)

    def _permission(self, login: str) -> str:
        """Returns `admin`, `write` (which includes maintain), `read` or `none`."""
        try:
            return str(self._get(f"/collaborators/{quote(login)}/permission", dict)["permission"])
        except ApiError as error:
            if not error.refused:
                raise
            return "none"

    def comments(self, pull: int) -> list[Comment]:
        return list(self._list(f"/issues/{pull}/comments", Comment))

    def comments_since(self, moment: datetime) -> Iterator[Comment]:
        """Yields the whole repository's comments that were updated since `moment`, newest first."""
        since = moment.strftime("%Y-%m-%dT%H:%M:%SZ")
        return self._list("/issues/comments", Comment, sort="created", direction="desc", since=since)

    def edited_ids(self, comments: Sequence[Comment]) -> set[int]:
        """Returns the IDs of those comments that were edited, or are gone.

        `updated_at` alone can't tell: it can be a second after `created_at` from the start, and hiding a comment moves
        it. GraphQL knows of real edits.
        """
        touched = [comment for comment in comments if comment.created_at != comment.updated_at]
        edited = set()
        for start in range(0, len(touched), PAGE):
            part = touched[start : start + PAGE]
            nodes = self._connection.graphql(_LAST_EDITED_QUERY, ids=[comment.node_id for comment in part])["nodes"]
            edited |= {
                comment.id for comment, node in zip(part, nodes, strict=True) if not node or node["lastEditedAt"]
            }
        return edited

    def own_issues(self) -> Iterator[Issue]:
        return self._list("/issues", Issue, creator=self.login, state="all", sort="updated", direction="desc")

    def open_issue(self, title: str, body: str) -> None:
        self._send("POST", "/issues", {"title": title, "body": body}, once=True)

    def edit_issue(self, issue: Issue) -> None:
        self._send("PATCH", f"/issues/{issue.number}", {"title": issue.title, "body": issue.body, "state": issue.state})

    def post_comment(self, pull: int, body: str) -> Comment:
        """Posts a comment exactly once.

        Bodies start with a marker of their own, so after an unclear failure the comment can be looked for before trying
        again.
        """
        attempt = 0
        while True:
            attempt += 1
            try:
                return _convert(self._send("POST", f"/issues/{pull}/comments", {"body": body}, once=True), Comment)
            except ApiError as error:
                if error.refused or attempt == TRIES:
                    raise
            for comment in self.comments(pull):
                mine = comment.user and (comment.user.type == "Bot" or comment.author == self.login)
                if mine and comment.body.strip() == body.strip():
                    return comment

    def edit_comment(self, comment: int, body: str) -> None:
        self._send("PATCH", f"/issues/comments/{comment}", {"body": body})

    def delete_comment(self, comment: int) -> None:
        with suppress(ApiError):
            self._send("DELETE", f"/issues/comments/{comment}")

    def react(self, comment: int, content: str) -> None:
        with suppress(ApiError):
            self._send("POST", f"/issues/comments/{comment}/reactions", {"content": content}, once=True)

    def statuses(self, commit: str, context: str) -> Iterator[Status]:
        """Yields the commit's statuses with this context, newest first.

        GitHub lists every context's history together, so a page is fetched only when the caller reads that far.
        """
        try:
            yield from (
                found for found in self._list(f"/commits/{commit}/statuses", Status) if found.context == context
            )
        except ApiError as error:
            if error.status != 404:
                raise

    def status(self, commit: str, context: str) -> Status | None:
        return next(self.statuses(commit, context), None)

    def post_status(self, commit: str, status: Status) -> None:
        self._send("POST", f"/statuses/{commit}", msgspec.to_builtins(status))

    def run(self, run: int) -> WorkflowRun:
        self._fetched_runs[run] = self._get(f"/actions/runs/{run}", WorkflowRun)
        return self._fetched_runs[run]

    def attempt(self, run: int, number: int) -> WorkflowRun | None:
        """Returns a run as it was at attempt `number`."""
        return self._find(f"/actions/runs/{run}/attempts/{number}", WorkflowRun)

    def runs(self, kind: WorkflowKind = "", **query: str) -> list[WorkflowRun]:
        """Returns the workflow's newest hundred runs that match the query, newest first.

        The list comes from an index that lags, so runs that were already fetched by ID are added.
        """
        answer = self._find(f"/actions/workflows/{self.project.workflow(kind)}/runs", dict, per_page=PAGE, **query)
        runs = {run.id: run for run in _convert(answer["workflow_runs"] if answer else [], list[WorkflowRun])}
        for run in self._fetched_runs.values():
            fields = {"event": run.event, "head_sha": run.head_sha, "branch": run.head_branch}
            if run.belongs_to(self.project.workflow_path(kind)) and query.items() <= fields.items():
                runs[run.id] = max(runs.get(run.id, run), run, key=lambda seen: (seen.run_attempt, seen.finished))
        return sorted(runs.values(), key=lambda run: -run.id)

    def jobs(self, run: int) -> list[WorkflowJob]:
        """Returns the latest attempt of each of the run's jobs."""
        return list(self._list(f"/actions/runs/{run}/jobs", WorkflowJob, "jobs", filter="latest"))

    def artifacts(self, run: int, limit: int) -> list[Artifact]:
        return list(islice(self._list(f"/actions/runs/{run}/artifacts", Artifact, "artifacts"), limit))

    def artifacts_named(self, name: str) -> Iterator[Artifact]:
        return self._list("/actions/artifacts", Artifact, "artifacts", name=name)

    def download(self, artifact: int, limit: int) -> bytes:
        return self._connection.download(f"{self._root}/actions/artifacts/{artifact}/zip", limit)

    def rerun(self, run: WorkflowRun, job: WorkflowJob | None) -> None:
        """Re-runs one job, or the whole run if `job` is None."""
        try:
            self._send("POST", f"/actions/jobs/{job.id}/rerun" if job else f"/actions/runs/{run.id}/rerun", {})
        except ApiError:
            # An earlier try, or another command at the same moment, may have started it.
            if self.run(run.id).run_attempt == run.run_attempt:
                raise

    def cancel(self, run: int) -> None:
        self._send("POST", f"/actions/runs/{run}/cancel")

    def dispatch(self, kind: WorkflowKind, **inputs: str) -> None:
        """Starts one of the project's workflows on the default branch."""
        body = {"ref": self.repo.default_branch, "inputs": inputs}
        self._send("POST", f"/actions/workflows/{self.project.workflow(kind)}/dispatches", body)

    def file(self, name: str, ref: str, limit: int) -> bytes | None:
        """Returns a file's content at `ref`, or None if it does not exist. `name` is relative to the project."""
        return (self._file_at if is_sha(ref) else self._file)(self.project.path(name), ref, limit)

    def _file(self, path: str, ref: str, limit: int) -> bytes | None:
        found = self._find(f"/contents/{quote(path)}", object, ref=ref)
        if found is None:
            return None
        if not isinstance(found, dict) or found.get("type", "file") != "file" or found.get("size", 0) > limit:
            raise InputError(f"{path}: is not a file of at most {limit >> 20} MiB. Replace it with one.")
        if found.get("encoding") == "none":  # Above 1 MB, only the blob has the content.
            return self.blob(found["sha"])
        return base64.b64decode(found["content"])

    def blob(self, sha: str) -> bytes:
        return base64.b64decode(self._get(f"/git/blobs/{sha}", dict)["content"])

    def _tree(self, commit: str) -> dict[str, Blob]:
        """Returns the entries of the commit's tree by path. GitHub lists 100,000 at most."""
        listed = self._get(f"/git/trees/{commit}", dict, recursive="1")["tree"]
        return {blob.path: blob for blob in _convert(listed, list[Blob])}

    def _commit(self, sha: str) -> Commit | None:
        return self._find(f"/git/commits/{sha}", Commit)

    def history(self, ref: str) -> list[ListedCommit]:
        """Returns the newest hundred commits that `ref` contains, by date."""
        return self._find("/commits", list[ListedCommit], sha=ref, per_page=PAGE) or []

    def compare(self, base: str, head: str) -> CommitComparison | None:
        return self._find(f"/compare/{quote(base)}...{quote(head)}", CommitComparison, per_page=1)

    def merge_base(self, first: str, second: str) -> str | None:
        found = self.compare(first, second)
        return found.merge_base_commit.sha if found else None

    def is_protected(self, branch: str) -> bool:
        return bool(self._get(f"/branches/{quote(branch)}", dict).get("protected"))

    def push(self, branch: str, parent: str, files: Mapping[str, tuple[str, str]], message: str) -> str:
        """Commits files, each a mode and a text, on top of `parent`, and returns the new commit.

        GitHub answers 422 if the branch has moved on.
        """
        blobs = [{"path": path, "mode": mode, "type": "blob", "content": text} for path, (mode, text) in files.items()]
        base_tree = self._get(f"/git/commits/{parent}", Commit).tree.sha
        tree = self._send("POST", "/git/trees", {"base_tree": base_tree, "tree": blobs})["sha"]
        commit: str = self._send("POST", "/git/commits", {"message": message, "tree": tree, "parents": [parent]})["sha"]
        self._send("PATCH", f"/git/refs/heads/{quote(branch)}", {"sha": commit, "force": False})
        return commit

    def _send(self, verb: str, path: str, body: Any = None, *, once: bool = False) -> Any:
        return self._connection.send(verb, self._root + path, body, once=once)

    def _get(self, path: str, kind: type[T], **query: Any) -> T:
        return _convert(self._connection.send("GET", self._root + path, **query), kind)

    def _find(self, path: str, kind: type[T], **query: Any) -> T | None:
        """Does as `_get`, but returns None for a 404."""
        try:
            return self._get(path, kind, **query)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _list(self, path: str, kind: type[T], key: str | None = None, **query: Any) -> Iterator[T]:
        return (_convert(item, kind) for item in self._connection.pages(self._root + path, key, **query))


def _convert(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"GITHUB_API_URL: gave an answer that is not GitHub's: {error}. Check the address.") from None
