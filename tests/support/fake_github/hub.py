"""What GitHub holds, and what people and runners do to it outside the API."""

import io
import itertools
import zipfile
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from support.fake_github.store import Store

UPSTREAM = "acme/models"
FORK = "outsider/models"
ACTIONS_BOT = "github-actions[bot]"
PERMISSIONS = {"admin": "admin", "maintainer": "write", "colleague": "write"}


@dataclass
class Token:
    login: str
    permissions: dict


@dataclass
class Pull:
    number: int
    author: str
    repo: str
    branch: str
    base: str = "main"
    state: str = "open"
    maintainer_can_modify: bool = False
    draft: bool = False


@dataclass
class Run:
    id: int
    event: str
    repo: str
    branch: str
    head_sha: str
    # What a job checks out: for a pull request, the merge commit.
    sha: str
    started_at: str
    path: str = ".github/workflows/accuracy.yml"
    status: str = "queued"
    conclusion: str | None = None
    attempt: int = 1
    rerun_by: str | None = None
    jobs: dict = field(default_factory=dict)
    artifacts: list = field(default_factory=list)
    # How each earlier attempt ended.
    conclusions: list = field(default_factory=list)


def zipped(data, name="results.json", compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


class Hub:
    def __init__(self, folder):
        self.store = Store(folder / "origin.git")
        self.permissions = dict(PERMISSIONS)
        self.protected = {"main"}
        self.tokens, self.pulls, self.runs, self.comments = {}, {}, {}, {}
        self.statuses, self.reactions, self.dispatches = [], [], []
        self.issues = {}
        # The workflow that pushes and pull requests start.
        self.workflow = Run.path
        self.app_public_key = None
        self.forks_accept_tokens = False
        self._ids = itertools.count(1000)
        self.clock = datetime.now(UTC)

    def next_id(self):
        return next(self._ids)

    def now(self):
        """Each call is a second later."""
        self.clock += timedelta(seconds=1)
        return self.clock.strftime("%Y-%m-%dT%H:%M:%SZ")

    def token(self, permissions, login=ACTIONS_BOT):
        secret = f"token-{self.next_id()}"
        self.tokens[secret] = Token(login, permissions)
        return secret

    def tip(self, branch="main", repo=UPSTREAM):
        return self.store.tips.get((repo, branch))

    def head(self, pull):
        return self.tip(pull.branch, pull.repo)

    def push(self, files, branch="main", repo=UPSTREAM):
        """A person's commit. A new branch starts from main. Returns the run that it starts, if any."""
        parent = self.tip(branch, repo) or self.tip()
        tree = self.store.tree(parent, files)
        return self.move(repo, branch, self.store.commit(tree, filter(None, [parent]), f"Change {self.next_id()}"))

    def move(self, repo, branch, sha, by=None):
        self.store.move(repo, branch, sha)
        if (repo, branch) == (UPSTREAM, "main"):
            return self.add_run("push", repo, branch, sha, sha)
        pull = next((pull for pull in self.pulls.values() if (pull.repo, pull.branch) == (repo, branch)), None)
        return pull and self._test(pull, held=by == ACTIONS_BOT)

    def open_pull(self, files, author, repo=UPSTREAM, held=False, **fields):
        number = len(self.pulls) + 1
        pull = Pull(number, author, repo, **{"branch": f"topic/{number}", **fields})
        self.push(files, pull.branch, repo)
        self.pulls[number] = pull
        self._test(pull, held)
        return pull

    def enqueue(self, pull, behind=None):
        base = behind.sha if behind else self.tip()
        sha = self.store.merge(base, self.head(pull))
        return self.add_run("merge_group", UPSTREAM, f"gh-readonly-queue/main/pr-{pull.number}-{base}", sha, sha)

    def dispatched(self, branch="main"):
        """The run that "Run workflow" starts."""
        return self.add_run("workflow_dispatch", UPSTREAM, branch, self.tip(branch), self.tip(branch))

    def run_of(self, pull):
        return [run for run in self.runs.values() if (run.head_sha, run.path) == (self.head(pull), self.workflow)][-1]

    def add_run(self, event, repo, branch, head_sha, sha):
        run = Run(self.next_id(), event, repo, branch, head_sha, sha, self.now(), self.workflow)
        self.runs[run.id] = run
        return run

    def set_job(self, run, name, status, conclusion=None):
        runner = None if status == "queued" or conclusion == "cancelled" else "runner-1"
        fields = {"status": status, "conclusion": conclusion, "started_at": self.now(), "runner_name": runner}
        run.jobs[name] = {"id": self.next_id(), "name": name, **fields}

    def upload(self, run, name, data):
        assert all(artifact["name"] != name for artifact in run.artifacts), "GitHub refuses a name that is taken"
        run.artifacts.append({"id": self.next_id(), "name": name, "data": data, "created_at": self.now()})

    def finish(self, run, conclusion="success"):
        run.status, run.conclusion = "completed", conclusion

    def rerun(self, run, jobs, by):
        """Keeps the artifacts of earlier attempts, as GitHub is reported to do at times."""
        run.attempt += 1
        run.conclusions.append(run.conclusion)
        run.status, run.conclusion, run.rerun_by, run.started_at = "queued", None, by, self.now()
        for name in jobs:
            self.set_job(run, name, "queued")

    def say(self, pull, login, body):
        now = self.now()
        comment = {"id": self.next_id(), "issue": pull.number, "login": login, "body": body}
        self.comments[comment["id"]] = comment | {"created_at": now, "updated_at": now}
        return self.comments[comment["id"]]

    def edit(self, comment, body):
        now = self.now()
        comment.update(body=body, updated_at=now, edited_at=now)

    def _test(self, pull, held):
        head = self.head(pull)
        run = self.add_run("pull_request", pull.repo, pull.branch, head, self.store.merge(self.tip(pull.base), head))
        if held:
            self.finish(run, "action_required")
        return run
