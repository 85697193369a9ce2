"""Tracks how far a run of the accuracy workflow has come, and whether a verdict should wait for the rest."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tolbot.github.api.client import Client
from tolbot.github.api.objects import WorkflowRun
from tolbot.github.results.artifacts import slot_of
from tolbot.github.results.status_inputs import fingerprint
from tolbot.model.settings import Settings


@dataclass(frozen=True)
class Progress:
    run: WorkflowRun
    # The verdict need not wait: the run has ended, or what is left is optional or has found no runner.
    settled: bool
    # The required jobs that are left are all still queued after `runner-wait-minutes`.
    stuck: bool = False
    # While the run is under way: the targets that must still report, and how many measuring jobs have ended.
    awaited: tuple[str, ...] = ()
    ended_jobs: int = 0

    @property
    def version(self) -> str:
        """Returns a fingerprint that changes whenever the run gets further."""
        run = self.run
        return fingerprint(run.id, run.run_attempt, run.finished, run.awaits_approval, self.settled, self.ended_jobs)


def progress_of(client: Client, run: WorkflowRun, settings: Settings) -> Progress:
    if not run.under_way:
        return Progress(run, settled=run.finished)
    jobs = [(slot[0] if (slot := slot_of(job)) else "", job.status) for job in client.jobs(run.id)]
    optional = settings.optional_targets
    busy = {target for target, status in jobs if status != "completed"}
    reported = {target for target, _ in jobs} - busy
    awaited = ((settings.targets.keys() - reported) | busy) - optional - {""}
    # GitHub itself would wait a day for a runner.
    left = {status for target, status in jobs if target not in optional} - {"completed"}
    stuck = left == {"queued"} and is_overdue(run, settings)
    ended = sum(bool(target) and status == "completed" for target, status in jobs)
    if stuck or (busy and busy <= optional and (not awaited or is_overdue(run, settings))):
        return Progress(run, settled=True, stuck=stuck, ended_jobs=ended)
    return Progress(run, settled=False, awaited=tuple(sorted(awaited)), ended_jobs=ended)


def is_overdue(run: WorkflowRun, settings: Settings) -> bool:
    """Returns whether the run started at least `runner-wait-minutes` ago."""
    limit = timedelta(minutes=settings.runner_wait_minutes)
    return run.run_started_at is not None and datetime.now(UTC) - run.run_started_at >= limit


def count_reruns(client: Client, run: WorkflowRun) -> int:
    """Returns how often the run was repeated.

    GitHub counts the wait for a maintainer's approval as an attempt, and this does not.
    """
    first = client.attempt(run.id, 1) if run.run_attempt > 1 else None
    return run.run_attempt - 1 - bool(first and first.awaits_approval)


def wait_for(
    client: Client, run: WorkflowRun, is_done: Callable[[WorkflowRun], bool], *, pause: float = 30, limit: float = 3600
) -> WorkflowRun:
    """Polls the run until `is_done` accepts it or `limit` seconds have passed, and returns its last state.

    The pauses grow, to save the token's requests.
    """
    waited = 0.0
    while not is_done(run) and waited < limit:
        time.sleep(pause)
        waited, pause, run = waited + pause, pause * 1.2, client.run(run.id)
    return run
