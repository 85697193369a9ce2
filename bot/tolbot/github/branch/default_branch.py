"""Reports on a branch: a status on each of its commits, and for the default branch, an issue while it is red."""

from collections.abc import Sequence

from msgspec.structs import replace

from tolbot.github.api.client import Client
from tolbot.github.branch import failure_issue
from tolbot.github.branch.failure_issue import CommitVerdict
from tolbot.github.pulls.assess import bad_settings_finding, judge_targets, malformed_file_report
from tolbot.github.pulls.publish import set_status
from tolbot.github.results import revisions
from tolbot.github.results.base import base_branch
from tolbot.github.results.missing_results import collect_results, explain_missing_results
from tolbot.github.results.progress import Progress, progress_of
from tolbot.github.results.status_inputs import StatusInputs, inputs_of
from tolbot.model.causes import Cause
from tolbot.model.errors import InputError
from tolbot.model.findings import Report
from tolbot.model.results import Results
from tolbot.report import escape
from tolbot.report.phrases import headline

# GitHub drops a queued report workflow when a newer one comes, so each report covers this many of the newest commits.
RECENT_COMMITS = 5


def report_branch(client: Client, name: str) -> None:
    """Updates the statuses of the branch's newest measured commits, and for the default branch, its issue."""
    branch, context = base_branch(client, name), client.project.branch_status(name)
    if not branch.runs:
        return
    settings = revisions.settings_at(client, name)[0]
    newest = {run.head_sha: run for run in reversed(branch.runs)}
    nightlies = [run for run in branch.runs if run.event != "push" and run.finished and settings.nightly_seeds > 1]
    measured = [sha for sha in branch.first_parents(branch.tip) if sha in newest]
    # Only the nightly run tries other inputs, so no later push stands in for it.
    last_night = [run.head_sha for run in nightlies[:1] if run.head_sha in measured[RECENT_COMMITS:]]
    commits = measured[:RECENT_COMMITS] + last_night
    # Oldest first, so that the issue finds the earlier verdicts in place.
    for sha in reversed(commits):
        progress = progress_of(client, newest[sha], settings)
        inputs = StatusInputs(run=progress.version, judged=progress.run.id)
        if inputs_of(client.status(sha, context)) == inputs:
            continue
        verdict = _judge(client, progress) if progress.settled or progress.ended_jobs else None
        state = verdict.state if verdict else "pending"
        description = "Measuring" if not verdict or state == "pending" else headline(verdict.report)
        if verdict and verdict.flaky and state != "pending":
            description = f"{failure_issue.FLAKY}{description}"
        set_status(client, sha, state, description, inputs.add_to_link(progress.run.html_url), context)
        if state not in ("success", "pending"):
            print(escape.terminal(f"{name} at {sha[:7]}: {description}."))
    if name == client.repo.default_branch:
        failure_issue.update(
            client,
            branch,
            commits,
            nightlies[:RECENT_COMMITS],
            lambda run: _judge(client, progress_of(client, run, settings)),
        )


def _judge(client: Client, progress: Progress) -> CommitVerdict:
    """Judges a commit by its own settings and entries. There is no base, so every failure counts.

    Its state is that of the tests' own inputs, so that it compares with other commits'.
    """
    run = progress.run
    settings, settings_problem = revisions.settings_at(client, run.head_sha)
    tolerances, problem = revisions.tolerances_at(client, run.head_sha)
    collected = collect_results(client, run, settings)

    history = [replace(results, tests=[]) for results in collected.results]

    def report_on(results: Sequence[Results]) -> Report:
        try:
            report = judge_targets(replace(settings, require_base=False), results, tolerances, history=history)
        except InputError as error:  # Two entries tie.
            report = malformed_file_report(str(error))
        report = malformed_file_report(problem) if problem else report
        findings = [bad_settings_finding(settings_problem)] if settings_problem else []
        findings += [finding for finding in report.findings if finding.cause is not Cause.DRIFT or finding.score]
        return explain_missing_results(
            client, replace(report, notes=collected.problems, findings=findings), progress, collected
        )

    report = report_on([results.on_own_inputs for results in collected.results])
    fails_elsewhere = any(test.own_input for results in collected.results for test in results.tests)
    seeded = report_on(collected.results) if fails_elsewhere else None
    return CommitVerdict(progress, report, collected.results, settings.optional_targets, seeded)
