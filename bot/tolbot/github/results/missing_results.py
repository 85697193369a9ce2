"""Collects a run's results, and explains the missing ones. Pull requests, merge groups and branches all use this."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from tolbot.github.api.client import Client
from tolbot.github.api.objects import WorkflowJob, WorkflowRun
from tolbot.github.results import approvals, artifacts
from tolbot.github.results.artifacts import RunArtifacts, slot_of
from tolbot.github.results.progress import Progress
from tolbot.judge.coverage import coverage
from tolbot.model.causes import Cause
from tolbot.model.findings import Finding, Report
from tolbot.model.reasons import Reason
from tolbot.model.results import Results
from tolbot.model.settings import Settings, Target
from tolbot.model.tolerances import FILE_NAME

_JOB_CONCLUSIONS = {
    "failure": "Its job failed, and the job's log says why.",
    "timed_out": "Its job ran out of time.",
    "cancelled": "Its job was cancelled, or ran out of time. Run it again.",
    "skipped": "Its job was skipped.",
    "success": "Its job succeeded, but uploaded none that can be used.",
}


def collect_results(client: Client, run: WorkflowRun, settings: Settings) -> RunArtifacts:
    """Downloads a run's results, and leaves out those that were not measured as `settings` ask.

    A pull request can edit a target's device and mode, so results that differ from the base's settings don't count.
    """
    found = artifacts.collect(client, artifacts.latest_artifacts(client, run))
    kept = RunArtifacts(problems=found.problems, expired=found.expired)
    for name, results in zip(found.names, found.results, strict=True):
        if mismatch := _settings_mismatch(results, settings.targets.get(results.run.target)):
            kept.problems.append(f"The artifact {name} was left out: {mismatch}.")
        else:
            kept.names.append(name)
            kept.results.append(results)
    return kept


def is_missing_result(finding: Finding) -> bool:
    return Reason.NO_RESULTS in finding.reasons


def explain_missing_results(
    client: Client, report: Report, progress: Progress, collected: RunArtifacts, new_targets: Collection[str] = ()
) -> Report:
    """Returns the report with an explanation for each missing result, leaving out those that are still on their way.

    `new_targets` were added to the base after the run began.
    """
    findings = [f for f in report.findings if progress.settled or not is_missing_result(f)]
    jobs = client.jobs(progress.run.id) if any(map(is_missing_result, findings)) else []
    shards = {
        coverage.missing_finding(Reason.NO_RESULTS, target, ("shard", *shard), "").id: shard
        for target, runs in coverage.by_target(collected.results).items()
        for shard in coverage.absent_shards(runs)
    }
    for index, finding in enumerate(findings):
        if is_missing_result(finding) and finding.target:
            shard = shards.get(finding.id)
            own_jobs = [
                j for j in jobs if (s := slot_of(j)) and s[0] == finding.target and (not shard or s[1] == shard[0])
            ]
            if finding.target in collected.expired:
                why = "They have expired. Push a commit to measure again."
            elif finding.target in new_targets and not own_jobs:
                why = "It was added to the base after this run began, so a retest won't help. Push a commit."
            else:
                why = _explain_job(own_jobs[0]) if own_jobs else _why_no_job(jobs)
            what = "Shard {}/{}".format(*shard) if shard else finding.target
            findings[index] = replace(finding, message=f"{what} sent no results. {why}")
    return approvals.with_findings(report, findings)


def unblock_optional_targets(report: Report, settings: Settings) -> Report:
    """Returns the report with the findings of optional targets no longer blocking.

    A loosened entry still blocks: it is a change to tolerances.json, and needs review on whichever target it shows.
    """
    optional = settings.optional_targets
    findings = [
        replace(finding, blocking=False)
        if finding.target in optional and not (finding.cause is Cause.LOOSENED and _is_about_an_entry(finding))
        else finding
        for finding in report.findings
    ]
    return approvals.with_findings(report, findings)


def _is_about_an_entry(finding: Finding) -> bool:
    return finding.entry is not None or finding.previous_entry is not None


def _explain_job(job: WorkflowJob) -> str:
    """Returns a sentence on why this job delivered no results."""
    if job.status == "in_progress":
        return "Its job is still running."
    if job.status != "completed" or (job.conclusion == "cancelled" and not job.runner_name):
        return "No runner has taken its job. Check its runners."
    return _JOB_CONCLUSIONS.get(job.conclusion or "", _JOB_CONCLUSIONS["failure"])


def _why_no_job(jobs: Sequence[WorkflowJob]) -> str:
    others = {job.conclusion for job in jobs if not slot_of(job)}
    if "failure" in others:
        return "A job that it needs failed, and that job's log says why."
    return _JOB_CONCLUSIONS["skipped"] if "skipped" in others else "The run has no job for it."


def _settings_mismatch(results: Results, target: Target | None) -> str | None:
    """Returns how the results' root folder, device, mode or ranks differ from what is required, or None."""
    machine = results.run.machine
    if results.run.root:
        return f"pytest's root folder is not the one with {FILE_NAME}. Give pytest `--rootdir=.` in accuracy.yml"
    if target and machine and target.device not in ("auto", machine.device):
        return f"it ran on {machine.device}, and the base's settings ask for {target.device}"
    if target and results.run.mode != target.mode:
        return f"it ran in mode {results.run.mode}, and the base's settings ask for {target.mode}"
    if target and results.run.ranks < target.ranks:
        return f"it ran with `ranks = {results.run.ranks}`, and the base's settings ask for {target.ranks}"
    return None
