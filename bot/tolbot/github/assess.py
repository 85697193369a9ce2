"""Judges a pull request from its raw measurements, by the base branch's settings and tolerances."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tolbot.github import grants, revisions
from tolbot.github.artifacts import Collected, collect
from tolbot.github.client import Client
from tolbot.github.objects import WorkflowRun
from tolbot.github.snapshot import Snapshot
from tolbot.judge.judging import base_gaps, judge
from tolbot.model.causes import Cause
from tolbot.model.errors import InputError
from tolbot.model.findings import Counts, Finding, Report, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.results import Results
from tolbot.model.settings import Settings, Target
from tolbot.model.tolerances import FILE_NAME, Tolerances


class Given(NamedTuple):
    """Results from files, in place of a workflow run's."""

    results: Sequence[Results]
    base: Sequence[Results] = ()


@dataclass
class Assessment:
    snapshot: Snapshot
    # Before approvals.
    judged: Report
    # None where nothing can be approved.
    digest: str | None = None
    artifacts: Sequence[str] = ()
    # How many of the results had the base's to be compared with.
    base: Literal["all", "some", "none"] = "none"

    @cached_property
    def report(self) -> Report:
        return grants.honour(self.judged, self.snapshot.thread.granted, self.snapshot.code)

    @property
    def outcome(self) -> str:
        """The same for two runs with the same findings."""
        return hashlib.sha256(" ".join(sorted(f.id for f in self.judged.findings)).encode()).hexdigest()[:12]


def assess(client: Client, snapshot: Snapshot, given: Given | None = None) -> Assessment | None:
    """None while the results are outstanding."""
    pull, settings, run = snapshot.pull, snapshot.settings, snapshot.measured
    if given:
        collected = Collected(list(given.results))
    elif run:
        collected = collect_for(client, run, settings)
    else:
        return None
    span = revisions.span(client, pull, run.head_sha if run else pull.head.sha, collected.results)
    if given:
        base = revisions.BaseResults(list(given.base))
    else:
        base = revisions.base_results(client, pull.base.ref, span.base, settings.targets)
    notes = [*collected.problems, *_notes(client, snapshot, span, base)]
    approved, problem = revisions.tolerances_at(client, span.base)
    notes += [f"The base's {FILE_NAME} counts as empty: {problem}"] if problem else []
    at_fork = approved if span.fork_point == span.base else revisions.tolerances_at(client, span.fork_point)[0]
    head, problem = revisions.tolerances_at(client, pull.head.sha)
    if problem:
        return Assessment(snapshot, malformed(problem))
    try:
        tolerances = revisions.merged(approved, at_fork, head)
        report = judge_by(settings, collected.results, tolerances, base.results, approved)
    except InputError as error:  # Two entries tie.
        return Assessment(snapshot, malformed(str(error)))
    report.notes[:0] = notes
    if snapshot.settings_problem:
        report = grants.with_findings(report, [unknown_targets(snapshot.settings_problem), *report.findings])
    digest = None if given else grants.digest(client.name, pull.number, pull.head.sha, report.findings, snapshot.code)
    assessment = Assessment(snapshot, report, digest, collected.names)
    if base.results:
        assessment.base = "some" if any(base_gaps(collected.results, base.results)) else "all"
    return assessment


def judge_by(
    settings: Settings,
    runs: Sequence[Results],
    tolerances: Tolerances,
    base: Sequence[Results] = (),
    approved: Tolerances | None = None,
) -> Report:
    return judge(runs, tolerances, base=base, base_tolerances=approved, targets=settings.targets, settings=settings)


def collect_for(client: Client, run: WorkflowRun, settings: Settings) -> Collected:
    """A pull request can edit a target's device and mode. Results that differ from the base's don't count."""
    found = collect(client, run)
    kept = Collected(problems=found.problems)
    for name, results in zip(found.names, found.results, strict=True):
        if difference := _difference(results, settings.targets.get(results.run.target)):
            kept.problems.append(f"The artifact {name} was left out: {difference}.")
        else:
            kept.names.append(name)
            kept.results.append(results)
    return kept


def malformed(problem: str) -> Report:
    return Report(verdict="fail", counts=Counts(), findings=[_error(FILE_NAME, problem)])


def unknown_targets(problem: str) -> Finding:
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


def _difference(results: Results, target: Target | None) -> str | None:
    machine = results.run.machine
    if results.run.root:
        return f"pytest's root folder is not the one with {FILE_NAME}. Give pytest `--rootdir=.` in accuracy.yml"
    if target and machine and target.device not in ("auto", machine.device):
        return f"it ran on {machine.device}, and the base's settings ask for {target.device}"
    if target and results.run.mode != target.mode:
        return f"it ran in mode {results.run.mode}, and the base's settings ask for {target.mode}"
    return None


def _notes(client: Client, snapshot: Snapshot, span: revisions.Span, base: revisions.BaseResults) -> list[str]:
    notes, run = [], snapshot.measured
    if run and run.head_sha != snapshot.pull.head.sha:
        notes.append(f"Measured at {run.head_sha[:7]}. Since then, only the bot has changed {FILE_NAME}.")
    if run and not run.finished:
        minutes = snapshot.settings.runner_wait_minutes
        notes.append(f"No runner has taken some jobs in {minutes:g} minutes. If one does, this report is updated.")
    if base.commit and base.commit != span.base:
        notes.append(f"The base lacks results at {span.base[:7]}, so those of {base.commit[:7]} stand in.")
    if revisions.settings_at(client, snapshot.pull.head.sha) != revisions.settings_at(client, span.fork_point):
        notes.append("This pull request changes tolbot's settings. It is judged by those of the base branch.")
    return notes
