"""Judges a pull request from its raw measurements, by the base branch's settings and tolerances."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tolbot.github.api.client import Client
from tolbot.github.pulls.snapshot import Snapshot
from tolbot.github.results import approvals, revisions
from tolbot.github.results.artifacts import RunArtifacts
from tolbot.github.results.base import BaseResults, base_branch
from tolbot.github.results.missing_results import (
    collect_results,
    explain_missing_results,
    is_missing_result,
    unblock_optional_targets,
)
from tolbot.github.results.status_inputs import StatusInputs, fingerprint
from tolbot.judge.baseline.machines import MachineChange, machine_changes
from tolbot.judge.pipeline import base_gaps, judge
from tolbot.model.causes import Cause
from tolbot.model.errors import InputError
from tolbot.model.findings import Counts, Finding, Report, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.results import Results
from tolbot.model.settings import Settings
from tolbot.model.tolerances import FILE_NAME, Tolerances


class ResultFiles(NamedTuple):
    """Results from files, in place of a workflow run's."""

    results: Sequence[Results]
    base: Sequence[Results] = ()


@dataclass
class Assessment:
    """The verdict on a pull request, with all that its comment and status are written from."""

    snapshot: Snapshot
    before_approvals: Report
    status_inputs: StatusInputs
    # None where nothing can be approved.
    digest: str | None = None
    collected: RunArtifacts = field(default_factory=RunArtifacts)
    # How many of the results had the base's to be compared with.
    base_coverage: Literal["all", "some", "none", "expired"] = "none"
    # For each target, how its machine differs from the base's.
    upgrades: dict[str, list[MachineChange]] = field(default_factory=dict)
    # The base has changed tolerances.json too, and GitHub doesn't say that the branch merges.
    conflicts: bool = False

    @cached_property
    def report(self) -> Report:
        """Returns the report after approvals."""
        snapshot, findings = self.snapshot, self.before_approvals.findings
        other_grants = approvals.in_code_grants(findings, self.collected.results) if snapshot.thread.granted else {}
        if (run := snapshot.judged_run) and run.head_sha != snapshot.pull.head.sha:
            other_grants |= {
                f.id: approvals.grant_for_edit(f, run.head_sha, committed=True)
                for f in findings
                if f.suggestion or f.edit
            }
        return approvals.apply_grants(
            self.before_approvals, snapshot.thread.granted, snapshot.code_commit, other_grants
        )

    @property
    def bulk_findings(self) -> list[Finding]:
        """Returns the findings that the digest alone approves."""
        return approvals.approvable_in_bulk(
            self.before_approvals.findings, edits=self.snapshot.settings.approve_in_code
        )

    @property
    def is_partial(self) -> bool:
        """Returns whether some required results are still on their way."""
        return self.snapshot.judged_progress is not None and not self.snapshot.judged_progress.settled

    @property
    def unpushed(self) -> list[Finding]:
        """Returns the findings whose change is approved, and which block until it is on the branch."""
        granted, head = self.snapshot.thread.granted, self.snapshot.pull.head.sha
        blocking = [finding for finding in self.report.findings if finding.blocking] if granted else []
        return [
            f
            for f in blocking
            if approvals.awaits_push(f, granted) or approvals.grant_for_edit(f, head, committed=False) in granted
        ]

    @property
    def outcome_hash(self) -> str:
        """Returns a hash that is the same for two runs with the same findings."""
        return hashlib.sha256(" ".join(sorted(f.id for f in self.before_approvals.findings)).encode()).hexdigest()[:12]


def assess(client: Client, snapshot: Snapshot, result_files: ResultFiles | None = None) -> Assessment | None:
    """Judges the pull request from its run's artifacts, or from `result_files`.

    Returns None while no results are in.
    """
    pull, settings, run = snapshot.pull, snapshot.settings, snapshot.judged_run
    if result_files:
        collected = RunArtifacts(list(result_files.results))
    elif run:
        collected = collect_results(client, run, settings)
    else:
        return None
    commits = revisions.find_base_commits(client, pull, run.head_sha if run else pull.head.sha, collected.results)
    if result_files:
        base = BaseResults(list(result_files.base))
    else:
        base = base_branch(client, pull.base.ref).results(commits.base, settings.targets, collected.results)
    notes = [*collected.problems, *_notes(client, snapshot, commits), *_base_notes(base, commits.base)]
    base_tolerances, problem = revisions.tolerances_at(client, commits.base)
    notes += [f"The base's {FILE_NAME} counts as empty: {problem}"] if problem else []
    at_fork = (
        base_tolerances
        if commits.fork_point == commits.base
        else revisions.tolerances_at(client, commits.fork_point)[0]
    )
    head, problem = revisions.tolerances_at(client, pull.head.sha)
    if problem:
        return Assessment(snapshot, malformed_file_report(problem), snapshot.status_inputs)
    try:
        tolerances = revisions.with_branch_changes(base_tolerances, at_fork, head)
        report = judge_targets(settings, collected.results, tolerances, base.results, base_tolerances)
    except InputError as error:  # Two entries tie.
        return Assessment(snapshot, malformed_file_report(str(error)), snapshot.status_inputs)
    report.notes[:0] = notes
    if snapshot.judged_progress and any(map(is_missing_result, report.findings)):
        new_targets = settings.targets.keys() - revisions.settings_at(client, commits.base)[0].targets.keys()
        report = explain_missing_results(client, report, snapshot.judged_progress, collected, new_targets)
    if snapshot.settings_problem:
        report = approvals.with_findings(report, [bad_settings_finding(snapshot.settings_problem), *report.findings])

    assessment = Assessment(snapshot, report, snapshot.status_inputs, collected=collected)
    assessment.upgrades = machine_changes(collected.results, base.results)
    if base.results:
        assessment.base_coverage = "some" if any(base_gaps(collected.results, base.results)) else "all"
    elif base.expired:
        assessment.base_coverage = "expired"
    if result_files:
        return assessment
    if not assessment.is_partial:
        place = f"{client.name}/{client.project.folder}".rstrip("/")
        assessment.digest = approvals.digest(
            place, pull.number, pull.head.sha, report.findings, snapshot.code_commit, edits=settings.approve_in_code
        )
    _complete_status_inputs(client, assessment, base, commits.base)
    if head.entries != at_fork.entries:
        latest = revisions.tolerances_at(client, pull.base.ref)[0].entries
        assessment.conflicts = pull.mergeable is not True and latest not in (at_fork.entries, head.entries)
        assessment.status_inputs = replace(assessment.status_inputs, entries=fingerprint(latest))
    return assessment


def judge_targets(
    settings: Settings,
    runs: Sequence[Results],
    tolerances: Tolerances,
    base: Sequence[Results] = (),
    base_tolerances: Tolerances | None = None,
    history: Sequence[Results] = (),
) -> Report:
    """Judges results against all the targets in `settings`. The findings of optional targets don't block."""
    report = judge(
        runs,
        tolerances,
        base=base,
        base_tolerances=base_tolerances,
        targets=settings.targets,
        settings=settings,
        history=history,
    )
    return unblock_optional_targets(report, settings)


def malformed_file_report(problem: str) -> Report:
    """Returns the failing report for a tolerances.json that can't be used."""
    return Report(verdict="fail", counts=Counts(), findings=[_error(FILE_NAME, problem)])


def bad_settings_finding(problem: str) -> Finding:
    """Returns the blocking finding for a pyproject.toml that can't be read."""
    return _error("pyproject.toml", f"The base's settings can't be read, so its targets are unknown: {problem}")


def _error(file: str, message: str) -> Finding:
    return Finding(
        id=finding_id(Cause.ERROR, file),
        test=None,
        cause=Cause.ERROR,
        reasons=[Reason.BAD_FILE],
        message=message,
        file=file,
    )


def _complete_status_inputs(client: Client, assessment: Assessment, base: BaseResults, commit: str) -> None:
    """Adds the base's results and the approvals to the status inputs, where the verdict depends on them.

    A pass against the exact base commit, on the same machines, is final. Any other verdict may change with the base's
    runs.
    """
    snapshot, passes = assessment.snapshot, assessment.report.verdict == "pass"
    if not passes or base.inexact or not base.results or assessment.upgrades:
        arrived = base_branch(client, snapshot.pull.base.ref).results_version(commit)
        assessment.status_inputs = replace(assessment.status_inputs, base=commit, arrived=arrived)
    if passes:
        granted = fingerprint(sorted(snapshot.thread.granted)) if assessment.before_approvals.verdict == "fail" else ""
        assessment.status_inputs = replace(assessment.status_inputs, terms="", approvals=granted)


def _notes(client: Client, snapshot: Snapshot, commits: revisions.BaseCommits) -> Iterator[str]:
    run = snapshot.judged_run
    if run and run.head_sha != snapshot.pull.head.sha:
        yield f"Measured at {run.head_sha[:7]}. Since then, only the bot has changed tolerances."
    if snapshot.judged_progress and snapshot.judged_progress.stuck:
        minutes = snapshot.settings.runner_wait_minutes
        yield f"No runner has taken some jobs in {minutes:g} minutes. If one does, this report is updated."
    if snapshot.thread.has_lapsed_approvals:
        yield "An approval has lapsed: its comment was edited or deleted, or its author may no longer approve."
    if revisions.settings_at(client, snapshot.pull.head.sha) != revisions.settings_at(client, commits.fork_point):
        yield "This pull request changes tolbot's settings. It is judged by those of the base branch."


def _base_notes(base: BaseResults, commit: str) -> Iterator[str]:
    for other in sorted(set(base.commits.values()) - {commit}):
        targets = ", ".join(target for target, sha in base.commits.items() if sha == other)
        yield f"The base lacks results for {targets} at {commit[:7]}, so those of {other[:7]} are used instead."
    if base.expired:
        targets = ", ".join(sorted(base.expired))
        yield f"The base's results for {targets} have expired, so its own failures count against this change."
    if base.pending_run:
        yield "The base's own run has not ended. This is judged again when its results arrive."
