"""Brings a pull request's comment and status in line with its state. It is safe to run again, late or concurrently."""

from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from tolbot.github.api import actions
from tolbot.github.api.client import Client
from tolbot.github.api.objects import Pull, WorkflowRun, is_sha, same_repo
from tolbot.github.pulls.assess import Assessment, ResultFiles, assess
from tolbot.github.pulls.publish import as_markdown, publish, publish_waiting, set_pull_status
from tolbot.github.pulls.snapshot import Snapshot, fetch_snapshot
from tolbot.github.results.progress import progress_of, wait_for
from tolbot.github.results.status_inputs import fingerprint, inputs_of
from tolbot.report import escape, phrases

MAX_ROUNDS = 4
MAX_OPEN_PULLS = 100


def reconcile(
    client: Client, number: int, html_dir: Path | None = None, result_files: ResultFiles | None = None
) -> Assessment | None:
    """Judges a pull request and publishes the verdict.

    Returns the assessment, or None if there is none to publish. It takes a new snapshot after writing, and repeats if
    anything changed: a newer report may just have been overwritten.
    """
    snapshot, assessment = fetch_snapshot(client, number, runs=not result_files), None
    for _ in range(MAX_ROUNDS):
        if snapshot.pull.state != "open":
            print(f"#{number}: is closed, so it is left as it is.")
            return None
        if result_files and (other := _other_commit(client, snapshot.pull, result_files)):
            print(f"#{number}: these results are from {other[:7]}, which is not its head, so they are not reported.")
            return None
        assessment = assess(client, snapshot, result_files)
        if assessment and assessment.collected.expired and _keep_pass(client, snapshot):
            print(f"#{number}: its results have expired, and its pass stands.")
            return None
        if assessment:
            publish(client, assessment, html_dir)
        else:
            publish_waiting(client, snapshot)
        before, snapshot = snapshot, fetch_snapshot(client, number, runs=not result_files)
        if snapshot.version == before.version and len(snapshot.thread.reports) < 2:
            break
    is_complete = assessment and not assessment.is_partial
    outcome = phrases.headline(assessment.report) if assessment and is_complete else snapshot.waiting_for
    print(escape.terminal(f"#{number}: {outcome}."))
    if assessment:
        actions.add_summary(as_markdown(client, assessment, f"Accuracy of #{number}", limit=actions.SUMMARY_BYTES))
    return assessment


def pulls_of(client: Client, run: WorkflowRun) -> list[int]:
    """Returns the numbers of the open pull requests that a run measured, found by its repository and branch.

    A run's own list of pull requests is empty for forks, and an artifact could name any.
    """
    repo = run.head_repository
    if repo is None or not run.head_branch:
        return [pull.number for pull in islice(client.open_pulls(), MAX_OPEN_PULLS) if pull.head.sha == run.head_sha]
    pulls = client.open_pulls(head=f"{repo.full_name.partition('/')[0]}:{run.head_branch}")
    return [pull.number for pull in pulls if same_repo(pull.head.repo, repo)]


def await_attempt(client: Client, number: int, attempt: int) -> None:
    """Waits for this attempt of the pull request's run to settle.

    A re-run by GITHUB_TOKEN may end without an event. After an hour, the sweep takes over.
    """
    snapshot = fetch_snapshot(client, number)

    def has_ended(run: WorkflowRun) -> bool:
        return run.run_attempt >= attempt and progress_of(client, run, snapshot.settings).settled

    if snapshot.run:
        wait_for(client, snapshot.run, has_ended)


def _keep_pass(client: Client, snapshot: Snapshot) -> bool:
    """Renews a passing status whose results have expired, and returns whether it did.

    Without its results a pass can't be computed again, so it stands while its run, base branch and approvals are
    unchanged.
    """
    status, now = client.status(snapshot.pull.head.sha, client.project.status), snapshot.status_inputs
    if status is None or status.state != "success":
        return False
    approvals = fingerprint(sorted(snapshot.thread.granted))
    if before := inputs_of(status):
        stands = (before.run, before.into) == (now.run, now.into) and before.approvals in ("", approvals)
    else:
        stands = not snapshot.thread.has_lapsed_approvals
    if stands:
        link = replace(now, terms="", approvals=approvals if snapshot.thread.granted else "").add_to_link(
            status.target_url
        )
        set_pull_status(client, snapshot.pull, status.state, status.description or "", link)
    return stands


def _other_commit(client: Client, pull: Pull, result_files: ResultFiles) -> str | None:
    """Returns the commit that the results were measured at, if they don't count for this pull request.

    Results count for the head, for a merge of it, and for a commit that GitHub has never seen: a local merge.
    """
    for sha in {results.run.commit for results in result_files.results} - {pull.head.sha}:
        commit = client.commit(sha) if sha and is_sha(sha) else None
        if commit and pull.head.sha not in [parent.sha for parent in commit.parents[1:]]:
            return commit.sha
    return None
