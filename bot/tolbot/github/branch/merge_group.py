"""Reports on the merge queue. Tolerances were reviewed on the pull requests, so a group only passes or fails."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from tolbot.github.api import actions
from tolbot.github.api.client import Client
from tolbot.github.api.objects import WorkflowRun
from tolbot.github.pulls.assess import bad_settings_finding, judge_targets, malformed_file_report
from tolbot.github.pulls.links import source_links
from tolbot.github.pulls.publish import machine_change_note, set_status, state_of
from tolbot.github.pulls.snapshot import fetch_snapshot
from tolbot.github.results import approvals, revisions
from tolbot.github.results.artifacts import RunArtifacts
from tolbot.github.results.base import BaseResults, base_branch
from tolbot.github.results.missing_results import collect_results, explain_missing_results, is_missing_result
from tolbot.github.results.progress import Progress, is_overdue, progress_of
from tolbot.judge.baseline.machines import machine_changes
from tolbot.model.causes import Cause
from tolbot.model.errors import InputError
from tolbot.model.findings import Report
from tolbot.model.settings import Settings
from tolbot.report.markdown import render_markdown
from tolbot.report.phrases import headline

_QUEUE_BRANCH = re.compile(r"gh-readonly-queue/(?P<base>.+)/pr-(?P<pull>[0-9]+)-(?P<parent>[0-9a-f]+)")
_LONGEST_QUEUE = 20


def report_group(client: Client, run: WorkflowRun) -> None:
    """Judges a merge group's run and sets its status, which stays pending while results that matter are awaited."""
    queued = _QUEUE_BRANCH.fullmatch(run.head_branch or "")
    branch = queued["base"] if queued else client.repo.default_branch or "HEAD"
    settings, problem = revisions.settings_at(client, branch)
    progress = progress_of(client, run, settings)
    if not progress.settled:
        return set_status(client, run.head_sha, "pending", "Waiting for the accuracy workflow to finish", run.html_url)
    collected = collect_results(client, run, settings)
    report, base = _judge_group(client, progress, collected, branch, replace(settings, require_base=False), problem)
    blocking = [finding for finding in report.findings if finding.blocking]
    # A failure ejects the group for good, and the base's own results may yet excuse it.
    excusable = blocking and all(f.target in base.inexact and not is_missing_result(f) for f in blocking)
    if excusable and base.pending_run and not is_overdue(base.pending_run, settings):
        return set_status(client, run.head_sha, "pending", "Waiting for the base's results", base.pending_run.html_url)
    changes = machine_changes(collected.results, base.results) if blocking else {}
    description = headline(report) + (f" ({machine_change_note(changes)})" if changes else "")
    set_status(client, run.head_sha, state_of(report), description, actions.this_run_url() or run.html_url)
    summary = render_markdown(
        report,
        commit=run.head_sha,
        optional=settings.optional_targets,
        limit=actions.SUMMARY_BYTES,
        link=source_links(client, report, run.head_sha),
    )
    actions.add_summary(summary)
    return print(f"Merge group {run.head_sha[:7]}: {headline(report)}.")


def groups_without_verdict(client: Client) -> Iterator[WorkflowRun]:
    """Yields the runs of the newest merge groups whose status is absent or pending."""
    for run in client.runs(event="merge_group")[:_LONGEST_QUEUE]:
        status = client.status(run.head_sha, client.project.status)
        if status is None or status.state == "pending":
            yield run


def _judge_group(
    client: Client,
    progress: Progress,
    collected: RunArtifacts,
    branch: str,
    settings: Settings,
    settings_problem: str | None,
) -> tuple[Report, BaseResults]:
    """Returns the group's report after its pull requests' approvals, and the base results that were used."""
    run = progress.run
    tolerances, problem = revisions.tolerances_at(client, run.head_sha)
    if problem:
        return malformed_file_report(problem), BaseResults()
    try:
        # The base only excuses failures here. Findings that only a comparison with it reveals were for the review.
        own_ids = {
            f.id for f in judge_targets(settings, collected.results, tolerances).findings if f.cause is not Cause.DRIFT
        }
        fork_point = client.merge_base(branch, run.head_sha) or run.head_sha
        base = BaseResults()
        if own_ids:
            base = base_branch(client, branch).results(fork_point, settings.targets, collected.results)
        report = judge_targets(settings, collected.results, tolerances, base.results)
    except InputError as error:
        return malformed_file_report(str(error)), BaseResults()
    findings = [bad_settings_finding(settings_problem)] if settings_problem else []
    findings += [finding for finding in report.findings if finding.id in own_ids]
    report = explain_missing_results(
        client, replace(report, notes=collected.problems, findings=findings), progress, collected
    )
    for number in _members(client, run, fork_point):
        if report.verdict == "pass":
            break
        snapshot = fetch_snapshot(client, number, runs=False)
        report = approvals.apply_grants(report, snapshot.thread.granted, snapshot.code_commit, {})
    return report, base


def _members(client: Client, run: WorkflowRun, base: str) -> Iterator[int]:
    """Yields the numbers of the group's pull request and of those ahead of it, whose waivers it needs too.

    Each queue branch's name holds its parent commit.
    """
    branches = {other.head_sha: other.head_branch for other in client.runs(event="merge_group")}
    branch = run.head_branch
    for _ in range(_LONGEST_QUEUE):
        if not (queued := _QUEUE_BRANCH.fullmatch(branch or "")):
            return
        yield int(queued["pull"])
        branch = None if queued["parent"] == base else branches.get(queued["parent"])
