"""The sweep, which catches up with what no GitHub event announces.

That is a job that no runner takes, a lost report, a withdrawn approval, or base results that arrive late.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path

from tolbot.github.api.client import Client
from tolbot.github.api.connection import ApiError
from tolbot.github.api.objects import Pull, WorkflowRun, is_sha
from tolbot.github.branch.default_branch import report_branch
from tolbot.github.branch.merge_group import groups_without_verdict, report_group
from tolbot.github.handlers.unanswered import answer_lost_commands
from tolbot.github.pulls.reconcile import MAX_OPEN_PULLS, reconcile
from tolbot.github.pulls.snapshot import fetch_run, find_run, settings_fingerprint
from tolbot.github.pulls.thread import Thread
from tolbot.github.results import revisions
from tolbot.github.results.base import base_branch
from tolbot.github.results.progress import progress_of
from tolbot.github.results.status_inputs import StatusInputs, fingerprint, inputs_of
from tolbot.model.errors import InputError
from tolbot.report import escape

# A token has 1,000 requests an hour. A sweep stops after this many, and leaves the rest to the next sweep.
BUDGET = 500


class Sweep:
    """One pass over the repository that judges again whatever has an outdated status."""

    def __init__(self, client: Client, html_dir: Path | None) -> None:
        self._client, self._html_dir = client, html_dir
        self._failures: list[Exception] = []
        self._settings = cache(lambda branch: revisions.settings_at(client, branch)[0])
        self._tolerances = cache(partial(revisions.tolerances_at, client))

    def run_all(self) -> None:
        """Runs the hourly sweep: merge groups, the default branch, lost commands, then open pull requests."""
        default = self._client.repo.default_branch or "HEAD"
        self._report_merge_groups()
        with self._continue_on_error(default):
            report_branch(self._client, default)
        with self._continue_on_error("commands"):
            answer_lost_commands(self._client, {pull.number: pull for pull in self._pulls}, self._settings(default))
        self._reconcile(self._pulls)

    def after_branch_run(self, run: WorkflowRun) -> None:
        """Updates what a run on a branch affects.

        Its results affect the pull requests that were measured since its commit. If that commit changed the entries of
        tolerances.json, all pull requests into the branch are affected.
        """
        branch_name = run.head_branch or ""
        if run.finished:
            self._report_merge_groups()
        with self._continue_on_error(branch_name):
            report_branch(self._client, branch_name)
        if not run.finished and not progress_of(self._client, run, self._settings(branch_name)).settled:
            return self._reconcile([])
        branch = base_branch(self._client, branch_name)
        first_run_id = min((other.id for other in branch.runs if other.head_sha == run.head_sha), default=run.id)
        heads = {other.head_sha for other in self._recent_pull_runs if other.id > first_run_id}
        parent = next(islice(branch.first_parents(run.head_sha), 1, None), run.head_sha)
        entries_changed = self._tolerances(parent)[0].entries != self._tolerances(run.head_sha)[0].entries
        return self._reconcile(
            [p for p in self._pulls if p.base.ref == branch_name and (entries_changed or p.head.sha in heads)]
        )

    @cached_property
    def _pulls(self) -> list[Pull]:
        """Returns the open pull requests, one for each head commit, since a commit has only one status."""
        pulls, default = islice(self._client.open_pulls(), MAX_OPEN_PULLS), self._client.repo.default_branch
        ranked = sorted(pulls, key=lambda pull: (pull.base.ref == default, -pull.number))
        return sorted({pull.head.sha: pull for pull in ranked}.values(), key=lambda pull: pull.number)

    @cached_property
    def _recent_pull_runs(self) -> list[WorkflowRun]:
        return self._client.runs(event="pull_request")

    def _report_merge_groups(self) -> None:
        """Reports on the merge groups that lack a verdict. They go first, since one such holds up the whole queue."""
        for run in groups_without_verdict(self._client):
            with self._continue_on_error(f"Merge group {run.head_sha[:7]}"):
                report_group(self._client, run)

    def _reconcile(self, pulls: list[Pull]) -> None:
        """Reconciles the outdated pull requests within the request budget, then raises the sweep's first error.

        Each hour starts elsewhere in the list, so that all get their turn.
        """
        start = len(pulls) * (datetime.now(UTC).hour * 7 % 24) // 24
        for pull in pulls[start:] + pulls[:start]:
            if self._client.requests_sent >= BUDGET:
                print(f"Stopped after {self._client.requests_sent} requests. The next sweep goes on.")
                break
            with self._continue_on_error(f"#{pull.number}"):
                if self._is_outdated(pull):
                    reconcile(self._client, pull.number, self._html_dir)
        if self._failures:
            raise self._failures[0]

    def _is_outdated(self, pull: Pull) -> bool:
        """Returns whether the pull request has to be judged: its status is absent, or its inputs have changed."""
        client, run = self._client, find_run(self._recent_pull_runs, pull, pull.head.sha)
        status = client.status(pull.head.sha, client.project.status)
        inputs = inputs_of(status)
        if run is None and status and (inputs is None or inputs.open):
            run = fetch_run(client, pull, pull.head.sha)
        if inputs is None:
            return run is not None
        if run and progress_of(client, run, self._settings(pull.base.ref)).version != inputs.run:
            return True
        return not self._inputs_unchanged(inputs, pull)

    def _inputs_unchanged(self, inputs: StatusInputs, pull: Pull) -> bool:
        """Returns whether the base branch, settings, base results, entries and approvals still match `inputs`."""
        client, branch = self._client, pull.base.ref
        settings = self._settings(branch)
        if inputs.into != fingerprint(branch) or inputs.terms not in ("", settings_fingerprint(pull, settings)):
            return False
        if is_sha(inputs.base) and inputs.arrived != base_branch(client, branch).results_version(inputs.base):
            return False
        if inputs.entries and inputs.entries != fingerprint(self._tolerances(branch)[0].entries):
            return False
        return not inputs.approvals or inputs.approvals == fingerprint(
            sorted(Thread(client, pull, settings.bot_login).granted)
        )

    @contextmanager
    def _continue_on_error(self, what: str) -> Iterator[None]:
        """Logs and stores an error so that the sweep continues, unless GitHub itself is out of reach."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, InputError)
            print(escape.terminal(f"tolbot: {what}: {error if known else repr(error)}"), file=sys.stderr)
            if isinstance(error, ApiError) and not error.refused:
                raise
            self._failures.append(error)
