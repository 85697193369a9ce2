"""/approve-tolerances: records what a maintainer accepted, and commits the changes that it calls for."""

import time
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from tolbot.github.api.client import Client
from tolbot.github.api.connection import ApiError
from tolbot.github.api.objects import Comment, Pull
from tolbot.github.handlers import in_code
from tolbot.github.handlers.request import CommandRequest, Refusal
from tolbot.github.pulls import replies, selection
from tolbot.github.pulls.assess import Assessment, assess
from tolbot.github.pulls.commands import Approve
from tolbot.github.pulls.thread import ReplyRecord, hash_of
from tolbot.github.results import approvals
from tolbot.judge.edits.select_offers import entries_for
from tolbot.model.entries import Entry
from tolbot.model.errors import InputError
from tolbot.model.findings import Finding
from tolbot.model.tolerances import FILE_NAME, Tolerances
from tolbot.model.tolerances_file import MAX_BYTES, dump_tolerances, parse_tolerances
from tolbot.report import escape

_MAX_COMMAND_OPTIONS = 300


class CannotCommit(Exception):
    """The bot can't commit to the branch. The message is the reason, as Markdown."""


def approve(request: CommandRequest, command: Approve) -> None:
    """Carries out an approval: commits the entries and numbers if it can, and records the grants in a reply."""
    client, snapshot, comment = request.client, request.snapshot, request.comment
    assessment = _validated_assessment(request, command)
    chosen = _choose(assessment, command)
    head, approver = snapshot.pull.head.sha, snapshot.thread.approver(comment.author)
    edited = in_code.NO_EDITS
    if snapshot.settings.approve_in_code:
        done = {f.id for f in assessment.report.findings if f.waived and (f.suggestion or f.edit)}
        chosen = [finding for finding in chosen if finding.id not in done]
        edited = in_code.edit_numbers(client, head, chosen, assessment.collected.results)
    edited_ids = edited.fixed_ids
    # A bound whose number can't be changed can only be waived, which takes a reason.
    unedited_ids = {left.finding.id for left in edited.edits.left if left.finding.edit and not command.reason}
    rest = [finding for finding in chosen if finding.id not in edited_ids and finding.id not in unedited_ids]
    entries = [replace(entry, approved_by=approver) for entry in entries_for(rest, command.reason)]
    granted = {grant for finding in rest for grant in approvals.grants_for(finding, snapshot.code_commit)}
    granted.update(map(approvals.grant_as_written, entries), edited.grants)

    changes = {client.project.path(name): (edited.before[name], data) for name, data in edited.edits.files.items()}
    files = {path: (client.tree(head)[path].mode, data.decode()) for path, (_, data) in changes.items()}
    if entries:
        before = client.file(FILE_NAME, head, MAX_BYTES)
        path, after = client.project.path(FILE_NAME), _with_entries(before, entries)
        changes[path], files[path] = (before or b"", after), ("100644", after.decode())

    ids = edited_ids | {finding.id for finding in rest}
    left = sum(finding.blocking and finding.id not in ids for finding in assessment.report.findings)
    text, commit = replies.approved(approver, len(ids), left), ""
    if files:
        try:
            commit = _commit(request, files, _commit_message(len(entries) + len(edited.edits.made), approver, comment))
            text += f" {replies.committed(len(entries), len(edited.edits.made), commit, request.has_app)}"
        except CannotCommit as why:
            shell_command = _apply_command(client, assessment, rest, edited_ids)
            text += f"\n\n{replies.apply_by_hand(str(why), changes, shell_command)}"
    measured = snapshot.judged_run.head_sha if commit and snapshot.judged_run else head
    granted.update(approvals.grant_for_edit(f, measured, committed=bool(commit)) for f in chosen if f.id in edited_ids)
    record = ReplyRecord(
        to=comment.id, said=hash_of(comment), grants=tuple(sorted(granted)), commit=commit, parent=commit and head
    )
    snapshot.thread.reply(record, text + replies.edits(edited.edits))
    if commit:
        _await_head(client, snapshot.pull)


def _validated_assessment(request: CommandRequest, command: Approve) -> Assessment:
    """Judges the pull request.

    Refuses unless the commenter may approve, all results are in and the digest is current.
    """
    thread, login = request.snapshot.thread, request.comment.author
    if not thread.may_approve(login):
        raise Refusal(replies.OWN_PULL if thread.is_maintainer(login) else replies.NOT_A_MAINTAINER)
    assessment = assess(request.client, request.snapshot)
    if assessment is None or assessment.is_partial:
        raise Refusal(replies.not_ready(request.snapshot.waiting_for), reconcile=True)
    if assessment.digest is None:
        raise Refusal(replies.MALFORMED, reconcile=True)
    if assessment.digest != command.digest:
        raise Refusal(replies.stale(command.digest), reconcile=True)
    return assessment


def _choose(assessment: Assessment, command: Approve) -> list[Finding]:
    """Returns the findings that the command names, or else those of a bulk approval. Refuses if a reason is lacking."""
    findings = assessment.before_approvals.findings
    named = {finding.id: [finding] for finding in findings} | selection.named_groups(findings, assessment.upgrades)
    if unknown := [name for name in command.ids if not named.get(name)]:
        raise Refusal(replies.unknown_ids(unknown))
    bulk = assessment.bulk_findings
    filtered = selection.matching_filters(findings, command.filters) if command.filters else []
    if command.filters and not filtered:
        raise Refusal(replies.NOTHING_MATCHES)
    asked = [*(finding for name in command.ids for finding in named[name]), *filtered]
    chosen = list({finding.id: finding for finding in asked}.values()) or bulk
    if not chosen:
        blocking = [finding for finding in assessment.report.findings if finding.blocking]
        raise Refusal(replies.needs_reason(command.digest, blocking) if blocking else replies.NOTHING_BLOCKS)
    bulk_ids = {finding.id for finding in bulk}
    if not command.reason and (need_reason := [finding for finding in chosen if finding.id not in bulk_ids]):
        raise Refusal(replies.needs_reason(command.digest, need_reason))
    return chosen


def _with_entries(before: bytes | None, entries: Sequence[Entry]) -> bytes:
    """Returns the content of tolerances.json with the entries added. Refuses if it would be invalid."""
    try:
        after = dump_tolerances(
            (Tolerances() if before is None else parse_tolerances(before)).with_changes(entries), before
        )
        parse_tolerances(after)
    except InputError as error:
        raise Refusal(f"Nothing was approved, since the file would be invalid: {escape.markdown(str(error))}") from None
    return after


def _commit(request: CommandRequest, files: Mapping[str, tuple[str, str]], message: str) -> str:
    """Commits `files`, each a mode and a text, to the pull request's branch. Returns the new commit."""
    pull = request.snapshot.pull
    if pull.head.repo is None:
        raise CannotCommit("the fork is gone")
    if pull.from_fork and not pull.maintainer_can_modify:
        raise CannotCommit("the fork doesn't allow edits by maintainers")
    try:
        head_client = request.actor.for_repository(pull.head.repo.full_name)
        if pull.head.ref == head_client.repo.default_branch or head_client.is_protected(pull.head.ref):
            raise CannotCommit("the bot doesn't write to a default or protected branch")
        return head_client.push(pull.head.ref, pull.head.sha, files, message)
    except ApiError as error:
        if not error.refused:
            raise
        if request.client.pull(pull.number).head.sha != pull.head.sha:
            raise Refusal(replies.MOVED, reconcile=True) from None
        where = "the fork" if pull.from_fork else "the branch"
        raise CannotCommit(f"GitHub doesn't let the bot write to {where} ({escape.markdown(error.detail)})") from None


def _commit_message(count: int, approver: str, comment: Comment) -> str:
    """Returns the commit message. Test names stay out of it, since GitHub acts on `[skip ci]` and `fixes #1` there."""
    subject = "Set a tolerance" if count == 1 else f"Set {count} tolerances"
    return f"{subject}\n\nApproved by {approver} in {comment.html_url or f'comment {comment.id}'}\n"


def _apply_command(client: Client, assessment: Assessment, chosen: Sequence[Finding], edited: Collection[str]) -> str:
    """Returns the shell command with which the author can make the approved changes.

    It is safe to paste: every word of it is the bot's own, or was matched against a strict pattern.
    """
    run = assessment.snapshot.judged_run
    names = "".join(f" --name {name}" for name in assessment.collected.names[:_MAX_COMMAND_OPTIONS])
    offered = [finding for finding in chosen if approvals.offered_entry(finding)]
    reason = ' --reason "Approved in review"' if any(finding.candidate for finding in offered) else ""
    steps = [f'results=$(mktemp -d) && gh run download {run and run.id} --repo {client.name}{names} --dir "$results"']
    steps += [f"cd {client.project.folder}"] if client.project.folder else []
    for ids, options in ((sorted(edited), " --in-code"), ([finding.id for finding in offered], reason)):
        only = "".join(f" --only {name}" for name in ids) if len(ids) <= _MAX_COMMAND_OPTIONS else ""
        steps += [f'tolbot apply $(find "$results" -name results.json){only}{options}'] if ids else []
    return " &&\n  ".join(steps)


def _await_head(client: Client, before: Pull) -> None:
    """Waits up to 15 seconds for GitHub to show the pull request's new head."""
    for _ in range(15):
        if client.pull(before.number).head.sha != before.head.sha:
            return
        time.sleep(1)
