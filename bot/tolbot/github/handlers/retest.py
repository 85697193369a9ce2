"""/retest-accuracy: repeats the head commit's run, with the rights that the run had the first time."""

from msgspec.structs import replace

from tolbot.github.api.connection import ApiError
from tolbot.github.api.objects import WorkflowJob, WorkflowRun
from tolbot.github.handlers.request import CommandRequest, Refusal
from tolbot.github.pulls import replies
from tolbot.github.pulls.assess import assess
from tolbot.github.pulls.commands import Retest
from tolbot.github.pulls.publish import set_pull_status
from tolbot.github.pulls.thread import ReplyRecord
from tolbot.github.results.artifacts import slot_of
from tolbot.github.results.progress import count_reruns, wait_for
from tolbot.report.phrases import headline


def retest(request: CommandRequest, command: Retest) -> None:
    """Starts the re-run and replies. Without a GitHub App, it also dispatches a reporter that waits for the re-run."""
    client, snapshot = request.client, request.snapshot
    run, jobs = _run_to_repeat(request)
    job = _job_for(command.target, jobs)
    # A re-run can drop the artifacts, so the outcome is noted first.
    record = ReplyRecord(to=request.comment.id, run=run.id, attempt=run.run_attempt)
    if before := assess(client, snapshot):
        record = replace(record, outcome=before.outcome_hash, headline=headline(before.before_approvals))
    try:
        if not run.finished:  # GitHub can't re-run an unfinished run, and all that is left of this one is queued.
            request.actor.cancel(run.id)
            wait_for(client, client.run(run.id), lambda now: now.finished, pause=2, limit=120)
        request.actor.rerun(run, job)
    except ApiError as error:
        if not error.refused:
            raise
        raise Refusal(replies.refused_by_github(error.detail)) from None
    set_pull_status(client, snapshot.pull, "pending", "Retesting", run.html_url)
    snapshot.thread.reply(record, replies.retesting(run.head_sha, command.target, whole=job is None))
    if not request.has_app:
        client.dispatch("report", pr=str(snapshot.pull.number), attempt=str(run.run_attempt + 1))


def _run_to_repeat(request: CommandRequest) -> tuple[WorkflowRun, list[WorkflowJob]]:
    """Returns the head commit's run and its jobs. Refuses unless the commenter may repeat that run now."""
    snapshot, login = request.snapshot, request.comment.author
    run, limit, maintainer = snapshot.run, snapshot.settings.retest_limit, snapshot.thread.is_maintainer(login)
    if not maintainer and not snapshot.pull.opened_by(login):
        raise Refusal(replies.MAY_NOT_RETEST)
    if run is None:
        raise Refusal(replies.NO_RUN)
    if run.awaits_approval:
        raise Refusal(replies.AWAITS_APPROVAL)
    jobs = request.client.jobs(run.id)
    idle = snapshot.progress and snapshot.progress.settled and all(job.status != "in_progress" for job in jobs)
    if not run.finished and not idle:
        raise Refusal(replies.STILL_RUNNING)
    # A re-run skips GitHub's approval of fork code. A run whose approval lapsed or was denied has had no runner.
    if not any(job.runner_name or job.conclusion == "success" for job in jobs):
        raise Refusal(replies.AWAITS_APPROVAL)
    if not maintainer and count_reruns(request.client, run) >= limit:
        raise Refusal(replies.too_many_retests(limit))
    return run, jobs


def _job_for(target: str | None, jobs: list[WorkflowJob]) -> WorkflowJob | None:
    """Returns the one job to re-run, or None for all.

    GitHub re-runs one job or all of them, so a target with several shards takes all.
    """
    slots = [(slot[0], job) for job in jobs if (slot := slot_of(job))]
    target_jobs = [job for name, job in slots if name == target]
    if target and not target_jobs:
        raise Refusal(replies.unknown_target(target, sorted({name for name, _ in slots})))
    return target_jobs[0] if len(target_jobs) == 1 else None
