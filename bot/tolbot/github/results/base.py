"""The results of a base branch: for each target, those of the commit asked for, or else of its nearest ancestor."""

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
from tolbot.judge.coverage.coverage import is_whole
from tolbot.model.results import Results

ANCESTORS = 100
# The runs whose artifacts are listed one by one, and the most that are downloaded for one target.
NEAR = 3
_NAMESAKES = 300


@dataclass
class BaseResults:
    results: list[Results] = field(default_factory=list)
    # For each target, the commit that its results are of.
    commits: dict[str, str] = field(default_factory=dict)
    # The targets that lack whole results of the very commit, and those of them whose results have expired.
    inexact: set[str] = field(default_factory=set)
    expired: set[str] = field(default_factory=set)
    # The run of that commit that may yet bring them.
    late: WorkflowRun | None = None


class BaseBranch:
    """It asks GitHub for each thing once, so that many pull requests can be held against it."""

    def __init__(self, client: Client, name: str) -> None:
        self._client, self.name = client, name
        self._parents: dict[str, str | None] = {}
        self._artifacts, self._runs_of = cache(self._list_artifacts), cache(self._find_runs_of)
        self._uploaders, self._collected = cache(self._find_uploaders), lru_cache(8)(self._collect)

    @cached_property
    def runs(self) -> list[WorkflowRun]:
        """Newest first."""
        return self._own(self._listed)

    @cached_property
    def tip(self) -> str:
        return next(iter(self._read_history(self.name)), self.name)

    def line(self, commit: str) -> Iterator[str]:
        """The commit and its first parents. The commits of a merged branch were never measured by themselves."""
        sha: str | None = commit
        for _ in range(ANCESTORS):
            if sha is None:
                return
            yield sha
            if sha not in self._parents:
                self._read_history(sha)
            sha = self._parents.get(sha)

    def version(self, commit: str) -> str:
        """Changes when results arrive for the commit or just before it. It downloads nothing."""
        return fingerprint(
            [
                (run.id, run.run_attempt, run.finished or sorted(self._artifacts(run)))
                for run in islice(self._nearest(commit), NEAR)
            ]
        )

    def results(self, commit: str, targets: Collection[str], like: Sequence[Results] = ()) -> BaseResults:
        """Without `targets`, those that the nearest runs have. Of one commit's runs, one on machines `like` wins."""
        base = BaseResults()
        near = islice(self._nearest(commit), NEAR)
        for target in sorted(targets or {name for run in near for name, _ in self._artifacts(run)}):
            tried = self._tried(commit, target, like)
            usable = [(run, collected.results) for run, collected in tried if collected.results]
            if usable:
                run, own = max(usable, key=lambda pair: (is_whole(pair[1]), not machine_changes(like, pair[1])))
                base.results += own
                base.commits[target] = run.head_sha
            if not usable or run.head_sha != commit or not is_whole(own):
                base.inexact.add(target)
            if not usable and any(collected.expired for _, collected in tried):
                base.expired.add(target)
        if base.inexact:
            base.late = next((run for run in self._runs_of(commit) if run.under_way), None)
        return base

    def _tried(self, commit: str, target: str, like: Sequence[Results]) -> list[tuple[WorkflowRun, RunArtifacts]]:
        """Up to the first whole results. An outage of one target must not let its loosenings through."""
        tried: list[tuple[WorkflowRun, RunArtifacts]] = []
        whole_at = None
        for position, run in enumerate(self._nearest(commit)):
            if whole_at not in (None, run.head_sha) or len(tried) == NEAR:
                break
            if position >= NEAR and run.id not in self._uploaders(target):
                continue
            if any(name == target for name, _ in self._artifacts(run)):
                tried.append((run, collected := self._collected(run, target)))
                if collected.results and is_whole(collected.results):
                    whole_at = run.head_sha
                    if not machine_changes(like, collected.results):
                        break
        return tried

    def _read_history(self, ref: str) -> dict[str, str | None]:
        parents = {
            commit.sha: commit.parents[0].sha if commit.parents else None for commit in self._client.history(ref)
        }
        self._parents |= parents
        return parents

    def _nearest(self, commit: str) -> Iterator[WorkflowRun]:
        yield from self._runs_of(commit)
        for sha in islice(self.line(commit), 1, None) if self.runs else ():
            yield from (run for run in self.runs if run.head_sha == sha)

    @cached_property
    def _listed(self) -> list[WorkflowRun]:
        return self._client.runs(branch=self.name)

    def _find_runs_of(self, commit: str) -> list[WorkflowRun]:
        runs = [run for run in self.runs if run.head_sha == commit]
        if runs or len(self._listed) < PAGE:
            return runs
        return self._own(self._client.runs(branch=self.name, head_sha=commit))

    def _own(self, runs: Sequence[WorkflowRun]) -> list[WorkflowRun]:
        return [
            run
            for run in runs
            if run.is_of_a_branch and (run.head_repository is None or same_repo(run.head_repository, self._client.repo))
        ]

    def _list_artifacts(self, run: WorkflowRun) -> dict[Slot, Artifact]:
        return artifacts.current(self._client, run)

    def _collect(self, run: WorkflowRun, target: str) -> RunArtifacts:
        return artifacts.collect(self._client, {s: a for s, a in self._artifacts(run).items() if s[0] == target})

    def _find_uploaders(self, target: str) -> set[int | None]:
        """The runs in which a target reported. One list spares a request for each run of a long outage."""
        named = islice(self._client.artifacts_named(artifacts.first_name(target)), _NAMESAKES)
        return {artifact.workflow_run.id for artifact in named if artifact.workflow_run}


base_branch = lru_cache(8)(BaseBranch)
