"""Dispatches the event that started a workflow to the code that handles it."""

from contextlib import suppress
from pathlib import Path

from tolbot.github.api import actions
from tolbot.github.api.actions import Event
from tolbot.github.api.client import Client
from tolbot.github.api.objects import WorkflowRun
from tolbot.github.branch.merge_group import report_group
from tolbot.github.handlers.approve import approve
from tolbot.github.handlers.request import CommandRequest, Refusal
from tolbot.github.handlers.retest import retest
from tolbot.github.pulls import replies
from tolbot.github.pulls.commands import Approve, Command, Help, Retest, command_in_backticks, parse_command
from tolbot.github.pulls.reconcile import pulls_of, reconcile
from tolbot.github.pulls.snapshot import fetch_snapshot
from tolbot.github.pulls.thread import ReplyRecord
from tolbot.github.results.base import base_branch
from tolbot.github.results.progress import progress_of, wait_for
from tolbot.github.results.revisions import settings_at
from tolbot.github.sweep import Sweep
from tolbot.model.errors import InputError

NO_PULL = "There is no pull request to report on. Give --pr N, or set GITHUB_EVENT_PATH to an event that has one."


def pull_number_of(event: Event) -> int | None:
    """Returns the number of the pull request that the event is about, if any."""
    if event.pull_request:
        return event.pull_request.number
    return event.issue.number if event.issue and event.issue.pull_request is not None else None


def report_on_event(client: Client, event: Event, html_dir: Path | None) -> None:
    """Handles an event of the report or sweep workflow: a schedule, or an accuracy run that starts or ends."""
    if event.schedule:
        return Sweep(client, html_dir).run_all()
    if event.workflow_run is None:
        raise InputError(NO_PULL)
    # The trigger selects by the workflow's name, which any workflow of a pull request can take.
    run = client.run(event.workflow_run.id)
    if not run.belongs_to(client.project.workflow_path()):
        return print(f"Run {run.id} does not belong to {client.project.workflow()}, so it is not reported.")
    _report_run(client, run, html_dir)
    if event.action == "requested" and run.under_way:
        settings = settings_at(client, client.repo.default_branch or "HEAD")[0]
        # An optional target's job may keep the run open for a day, and no event tells when the others have ended.
        if settings.optional_targets:
            run = wait_for(client, run, lambda now: not now.under_way or progress_of(client, now, settings).settled)
            if run.under_way:
                base_branch.cache_clear()
                _report_run(client, run, html_dir)
    return None


def _report_run(client: Client, run: WorkflowRun, html_dir: Path | None) -> None:
    """Reports on whatever the run measured: a merge group, a branch or pull requests."""
    if run.event == "merge_group":
        return report_group(client, run)
    if run.is_branch_run:
        return Sweep(client, html_dir).after_branch_run(run)
    numbers = pulls_of(client, run) if run.event == "pull_request" else []
    for number in numbers:
        reconcile(client, number, html_dir)
    if not numbers:
        print(f"Run {run.id} belongs to no open pull request.")
    return None


def answer_comment(client: Client, event: Event, html_dir: Path | None) -> None:
    """Carries out or refuses the command in the event's comment, then brings the report up to date."""
    event_comment, number = event.comment, pull_number_of(event)
    if event_comment is None:
        raise InputError("There is no comment to answer. Set GITHUB_EVENT_PATH to an issue_comment event.")
    is_new_from_person = event.action == "created" and event_comment.from_person
    command = (
        parse_command(event_comment.body) or command_in_backticks(event_comment.body) if is_new_from_person else None
    )
    if command is None or number is None:
        return print("The comment holds no command.")
    client.react(event_comment.id, "eyes")
    snapshot = fetch_snapshot(client, number)
    comment = snapshot.thread.comments.get(event_comment.id)
    if comment is None:
        return print("The comment has been deleted.")
    digest = command.digest if isinstance(command, Approve) else None
    answered = any(record.to == event_comment.id for record in snapshot.thread.records)
    if not answered and not isinstance(command, Retest) and snapshot.thread.is_for_another_project(comment, digest):
        return print("The command is another project's to answer.")
    changed = True
    if not answered:
        try:
            if comment.body != event_comment.body or client.edited_ids([comment]):
                raise Refusal(replies.EDITED)
            _execute(CommandRequest(client, snapshot, comment, actions.app_credentials()), command)
            # Just after a re-run, GitHub may still show the attempt before it.
            changed = not isinstance(command, Retest)
        except Refusal as refusal:
            snapshot.thread.reply(ReplyRecord(to=event_comment.id), refusal.reply)
            changed = refusal.reconcile
        except InputError:
            # `to=0` leaves the comment unanswered, so that re-running the job tries the command again.
            with suppress(InputError):
                snapshot.thread.reply(
                    ReplyRecord(to=0, failed=event_comment.id), replies.failed(actions.this_run_url())
                )
            raise
    if changed:
        reconcile(client, number, html_dir)
    return print("The command has been answered.")


def _execute(request: CommandRequest, command: Command) -> None:
    if request.snapshot.pull.state != "open":
        raise Refusal(replies.CLOSED)
    if isinstance(command, Approve):
        approve(request, command)
    elif isinstance(command, Retest):
        retest(request, command)
    elif isinstance(command, Help):
        raise Refusal(replies.COMMANDS)
    else:
        raise Refusal(replies.mistake(command))
