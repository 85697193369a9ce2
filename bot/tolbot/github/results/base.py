"""Finds a base branch's results: for each target, those of the commit asked for, or else of its nearest ancestor."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import islice

from tolbot.github.api.client import Client
from tolbot.github.api.connection import PAGE
from tolbot.github.api.objects import Artifact, WorkflowRun, same_repo
from tolbot.github.results import artifacts
from tolbot.github.results.artifacts import RunArtifacts, Slot
from tolbot.github.results.status_inputs import fingerprint
from tolbot.judge.baseline.machines import machine_changes
from tolbot.judge.coverage.coverage import is_fully_reported
from tolbot.model.results import Results

MAX_ANCESTORS = 100
# How many runs have their artifacts listed one by one. It is also the most that are downloaded for one target.
NEAREST_RUNS = 3
_MAX_SAME_NAME_ARTIFACTS = 300


@dataclass
class BaseResults:
    results: list[Results] = field(default_factory=list)
    # For each target, the commit at which its results were measured.
    commits: dict[str, str] = field(default_factory=dict)
    # The targets that lack complete results at the exact commit, and those of them whose results have expired.
    inexact: set[str] = field(default_factory=set)
    expired: set[str] = field(default_factory=set)
    # An unfinished run of that commit, which may still deliver them.
    pending_run: WorkflowRun | None = None


class BaseBranch:
    """A branch's runs and results. Requests are cached, so that many pull requests can be compared with it."""

    def __init__(self, client: Client, name: str) -> None:
        self._client, self.name = client, name
        self._parents: dict[str, str | None] = {}
        self._artifacts, self._runs_of = cache(self._list_artifacts), cache(self._find_runs_of)
        self._uploaders, self._collected = cache(self._find_uploaders), lru_cache(8)(self._collect)

    @cached_property
    def runs(self) -> list[WorkflowRun]:
        """Returns the accuracy runs that measured the branch itself, newest first."""
        return self._branch_runs(self._listed_runs)

    @cached_property
    def tip(self) -> str:
        return next(iter(self._read_history(self.name)), self.name)

    def first_parents(self, commit: str) -> Iterator[str]:
        """Yields the commit and its first parents. The commits of a merged branch were never measured by themselves."""
        sha: str | None = commit
        for _ in range(MAX_ANCESTORS):
            if sha is None:
                return
            yield sha
            if sha not in self._parents:
                self._read_history(sha)
            sha = self._parents.get(sha)

    def results_version(self, commit: str) -> str:
        """Returns a fingerprint that changes when results arrive for the commit or just before it.

        It downloads nothing.
        """
        return fingerprint(
            [
                (run.id, run.run_attempt, run.finished or sorted(self._artifacts(run)))
                for run in islice(self._nearest_runs(commit), NEAREST_RUNS)
            ]
        )

    def results(self, commit: str, targets: Collection[str], head_results: Sequence[Results] = ()) -> BaseResults:
        """Returns each target's best results at `commit` or its nearest ancestor.

        With no `targets`, it takes those that the nearest runs have. Complete results are preferred, and among one
        commit's runs, one on the same machines as `head_results`.
        """
        base = BaseResults()
        near = islice(self._nearest_runs(commit), NEAREST_RUNS)
        for target in sorted(targets or {name for run in near for name, _ in self._artifacts(run)}):
            tried = self._download_candidates(commit, target, head_results)
            usable = [(run, collected.results) for run, collected in tried if collected.results]
            if usable:
                run, chosen = max(
                    usable, key=lambda pair: (is_fully_reported(pair[1]), not machine_changes(head_results, pair[1]))
                )
                base.results += chosen
                base.commits[target] = run.head_sha
            if not usable or run.head_sha != commit or not is_fully_reported(chosen):
                base.inexact.add(target)
            if not usable and any(collected.expired for _, collected in tried):
                base.expired.add(target)
        if base.inexact:
            base.pending_run = next((run for run in self._runs_of(commit) if run.under_way), None)
        return base

    def earlier_results(self, commit: str, target: str) -> Iterator[list[Results]]:
        """Yields the target's results from each run at or before the commit that has any, the nearest first."""
        for position, run in enumerate(self._nearest_runs(commit)):
            has_reported = position < NEAREST_RUNS or run.id in self._uploaders(target)
            if has_reported and (results := self._collected(run, target).results):
                yield results

    def _download_candidates(
        self, commit: str, target: str, head_results: Sequence[Results]
    ) -> list[tuple[WorkflowRun, RunArtifacts]]:
        """Downloads the target's results from the nearest runs, up to the first commit that has complete ones.

        It searches far back, since an outage of one target must not let its loosenings through.
        """
        tried: list[tuple[WorkflowRun, RunArtifacts]] = []
        complete_at = None
        for position, run in enumerate(self._nearest_runs(commit)):
            if complete_at not in (None, run.head_sha) or len(tried) == NEAREST_RUNS:
                break
            if position >= NEAREST_RUNS and run.id not in self._uploaders(target):
                continue
            if any(name == target for name, _ in self._artifacts(run)):
                tried.append((run, collected := self._collected(run, target)))
                if collected.results and is_fully_reported(collected.results):
                    complete_at = run.head_sha
                    if not machine_changes(head_results, collected.results):
                        break
        return tried

    def _read_history(self, ref: str) -> dict[str, str | None]:
        """Fetches a page of history from `ref`, and returns and remembers each commit's first parent."""
        parents = {
            commit.sha: commit.parents[0].sha if commit.parents else None for commit in self._client.history(ref)
        }
        self._parents |= parents
        return parents

    def _nearest_runs(self, commit: str) -> Iterator[WorkflowRun]:
        """Yields the runs of `commit`, then those of its first parents, nearest first."""
        yield from self._runs_of(commit)
        for sha in islice(self.first_parents(commit), 1, None) if self.runs else ():
            yield from (run for run in self.runs if run.head_sha == sha)

    @cached_property
    def _listed_runs(self) -> list[WorkflowRun]:
        return self._client.runs(branch=self.name)

    def _find_runs_of(self, commit: str) -> list[WorkflowRun]:
        runs = [run for run in self.runs if run.head_sha == commit]
        if runs or len(self._listed_runs) < PAGE:
            return runs
        return self._branch_runs(self._client.runs(branch=self.name, head_sha=commit))

    def _branch_runs(self, runs: Sequence[WorkflowRun]) -> list[WorkflowRun]:
        """Keeps the runs that measured a branch of this repository, and not a pull request or a fork."""
        return [
            run
            for run in runs
            if run.is_branch_run and (run.head_repository is None or same_repo(run.head_repository, self._client.repo))
        ]

    def _list_artifacts(self, run: WorkflowRun) -> dict[Slot, Artifact]:
        return artifacts.latest_artifacts(self._client, run)

    def _collect(self, run: WorkflowRun, target: str) -> RunArtifacts:
        return artifacts.collect(self._client, {s: a for s, a in self._artifacts(run).items() if s[0] == target})

    def _find_uploaders(self, target: str) -> set[int | None]:
        """Returns the IDs of the runs in which a target reported.

        One listing saves a request for each run of a long outage.
        """
        named = islice(self._client.artifacts_named(artifacts.first_artifact_name(target)), _MAX_SAME_NAME_ARTIFACTS)
        return {artifact.workflow_run.id for artifact in named if artifact.workflow_run}


base_branch = lru_cache(8)(BaseBranch)
