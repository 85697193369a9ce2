"""The state of a pull request at this moment. Events only say when to take a snapshot."""

from collections.abc import Iterable
from dataclasses import dataclass

from tolbot.github.api.client import Client
from tolbot.github.api.objects import Pull, WorkflowRun, same_repo
from tolbot.github.pulls.filters import Skip, why_skipped
from tolbot.github.pulls.thread import Thread
from tolbot.github.results.artifacts import slot_of
from tolbot.github.results.progress import Progress, count_reruns, progress_of
from tolbot.github.results.revisions import settings_at
from tolbot.github.results.status_inputs import StatusInputs, fingerprint
from tolbot.model.settings import Settings


@dataclass
class Snapshot:
    """A pull request with its base's settings, its comments and its accuracy run, as just fetched."""

    pull: Pull
    # The base branch's settings, and the error if they could not be read.
    settings: Settings
    settings_problem: str | None
    thread: Thread
    # The progress of the head commit's run.
    progress: Progress | None = None
    # The run to judge: the head commit's, or while that is outstanding, the one from before the bot's own commit.
    judged_progress: Progress | None = None
    skipped: Skip | None = None

    @property
    def run(self) -> WorkflowRun | None:
        """Returns the head commit's run."""
        return self.progress.run if self.progress else None

    @property
    def judged_run(self) -> WorkflowRun | None:
        """Returns the run whose results are judged."""
        return self.judged_progress.run if self.judged_progress else None

    @property
    def version(self) -> object:
        """Returns a value that differs between two snapshots whenever their verdicts could."""
        return (
            self.pull.head.sha,
            self.status_inputs,
            self.judged_progress and self.judged_progress.version,
            self.skipped,
            self.thread.records,
        )

    @property
    def status_inputs(self) -> StatusInputs:
        """Returns the status inputs that are known before any result is read."""
        return StatusInputs(
            run=self.progress.version if self.progress else "none",
            open=not (self.run and self.run.finished),
            into=fingerprint(self.pull.base.ref),
            terms=settings_fingerprint(self.pull, self.settings),
        )

    @property
    def code_commit(self) -> str:
        """Returns the last commit that the bot did not make."""
        return self.thread.same_code_commits()[-1]

    @property
    def waiting_for(self) -> str:
        """Returns the status description that says why there is no verdict."""
        if self.skipped:
            return self.skipped.value[1]
        if self.progress is None:
            if self.pull.mergeable is False:
                return "A merge conflict keeps the accuracy workflow from starting"
            return "Waiting for the accuracy workflow to start"
        if self.progress.run.awaits_approval:
            return "Waiting for a maintainer to approve the accuracy workflow's run"
        if self.progress.ended_jobs and self.progress.awaited:
            return f"Waiting for {', '.join(self.progress.awaited)}"
        return "Waiting for the accuracy workflow to finish"


def settings_fingerprint(pull: Pull, settings: Settings) -> str:
    """Returns a fingerprint of the settings, and of whether they skip the pull request as a draft."""
    return fingerprint(settings, pull.draft and settings.skip_drafts)


def fetch_snapshot(client: Client, number: int, *, runs: bool = True) -> Snapshot:
    """Fetches a pull request's state, and picks the run to judge. Without `runs`, it fetches no workflow runs."""
    pull = client.pull(number)
    settings, problem = settings_at(client, pull.base.ref or pull.base.sha)
    snapshot = Snapshot(pull, settings, problem, Thread(client, pull, settings.bot_login))
    for commit in snapshot.thread.same_code_commits() if runs else ():
        if (run := fetch_run(client, pull, commit)) is None:
            continue
        progress = progress_of(client, run, settings)
        if commit == pull.head.sha:
            snapshot.progress = progress
        if progress.settled:
            snapshot.judged_progress = progress
        # During a re-run, the earlier commit's verdict must not replace a failure of this one.
        if progress.settled or count_reruns(client, run):
            break
    if snapshot.judged_progress is None and snapshot.progress and snapshot.progress.ended_jobs:
        snapshot.judged_progress = snapshot.progress
    elif (
        (run := snapshot.judged_run)
        and (skip := why_skipped(client, pull, settings))
        and not _has_measured(client, run)
    ):
        snapshot.judged_progress, snapshot.skipped = None, skip
    return snapshot


def _has_measured(client: Client, run: WorkflowRun) -> bool:
    """Returns whether any measuring job ran.

    A workflow that lacks the filters measures anyway, and its results count.
    """
    return any(slot_of(job) and job.conclusion != "skipped" for job in client.jobs(run.id))


def fetch_run(client: Client, pull: Pull, commit: str) -> WorkflowRun | None:
    """Fetches the pull request's newest run at `commit` that was not skipped."""
    return find_run(client.runs(event="pull_request", head_sha=commit), pull, commit)


def find_run(runs: Iterable[WorkflowRun], pull: Pull, commit: str) -> WorkflowRun | None:
    """Returns the first of `runs` that measured `commit` on the pull request's own branch and was not skipped."""
    for run in runs:
        same_source = (
            pull.head.repo is None or run.head_repository is None or same_repo(run.head_repository, pull.head.repo)
        )
        if (
            same_source
            and run.head_sha == commit
            and run.head_branch in (None, pull.head.ref)
            and run.conclusion != "skipped"
        ):
            return run
    return None
