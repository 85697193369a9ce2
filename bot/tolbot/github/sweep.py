"""For what no event announces: a job that no runner takes, a lost report, a withdrawn approval, a late base."""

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
from tolbot.github.branch.default_branch import watch
from tolbot.github.branch.merge_group import report_group, unsettled_groups
from tolbot.github.handlers.unanswered import answer_late
from tolbot.github.pulls.reconcile import OPEN_PULLS, reconcile
from tolbot.github.pulls.snapshot import run_among, run_of, terms
from tolbot.github.pulls.thread import Thread
from tolbot.github.results import revisions
from tolbot.github.results.base import base_branch
from tolbot.github.results.progress import progress_of
from tolbot.github.results.status_inputs import StatusInputs, fingerprint, inputs_of
from tolbot.model.errors import InputError
from tolbot.report import escape

# A token has 1,000 requests an hour. What a sweep hasn't reached by this many waits for the next.
BUDGET = 500


class Sweep:
    def __init__(self, client: Client, pages: Path | None) -> None:
        self._client, self._pages = client, pages
        self._failures: list[Exception] = []
        self._settings = cache(lambda branch: revisions.settings_at(client, branch)[0])
        self._tolerances = cache(partial(revisions.tolerances_at, client))

    def everything(self) -> None:
        default = self._client.repo.default_branch or "HEAD"
        self._groups()
        with self._going_on(default):
            watch(self._client, default)
        with self._going_on("commands"):
            answer_late(self._client, {pull.number: pull for pull in self._pulls}, self._settings(default))
        self._reconcile(self._pulls)

    def after(self, run: WorkflowRun) -> None:
        """A branch's run bears on the pull requests measured since its commit, and its entries on all."""
        name = run.head_branch or ""
        if run.finished:
            self._groups()
        with self._going_on(name):
            watch(self._client, name)
        if not run.finished and not progress_of(self._client, run, self._settings(name)).settled:
            return self._reconcile([])
        branch = base_branch(self._client, name)
        first = min((one.id for one in branch.runs if one.head_sha == run.head_sha), default=run.id)
        heads = {one.head_sha for one in self._recent if one.id > first}
        parent = next(islice(branch.line(run.head_sha), 1, None), run.head_sha)
        moved = self._tolerances(parent)[0].entries != self._tolerances(run.head_sha)[0].entries
        return self._reconcile([p for p in self._pulls if p.base.ref == name and (moved or p.head.sha in heads)])

    @cached_property
    def _pulls(self) -> list[Pull]:
        """One for each head commit, since that has one status."""
        pulls, default = islice(self._client.open_pulls(), OPEN_PULLS), self._client.repo.default_branch
        ranked = sorted(pulls, key=lambda pull: (pull.base.ref == default, -pull.number))
        return sorted({pull.head.sha: pull for pull in ranked}.values(), key=lambda pull: pull.number)

    @cached_property
    def _recent(self) -> list[WorkflowRun]:
        return self._client.runs(event="pull_request")

    def _groups(self) -> None:
        """First, since a group without its verdict holds the whole queue up."""
        for run in unsettled_groups(self._client):
            with self._going_on(f"Merge group {run.head_sha[:7]}"):
                report_group(self._client, run)

    def _reconcile(self, pulls: list[Pull]) -> None:
        """Each hour starts elsewhere in the list, so that all get their turn. Then raises what went wrong."""
        start = len(pulls) * (datetime.now(UTC).hour * 7 % 24) // 24
        for pull in pulls[start:] + pulls[:start]:
            if self._client.spent >= BUDGET:
                print(f"Stopped after {self._client.spent} requests. The next sweep goes on.")
                break
            with self._going_on(f"#{pull.number}"):
                if self._is_unsettled(pull):
                    reconcile(self._client, pull.number, self._pages)
        if self._failures:
            raise self._failures[0]

    def _is_unsettled(self, pull: Pull) -> bool:
        client, run = self._client, run_among(self._recent, pull, pull.head.sha)
        status = client.status(pull.head.sha, client.project.status)
        basis = inputs_of(status)
        if run is None and status and (basis is None or basis.open):
            run = run_of(client, pull, pull.head.sha)
        if basis is None:
            return run is not None
        if run and progress_of(client, run, self._settings(pull.base.ref)).version != basis.run:
            return True
        return not self._holds(basis, pull)

    def _holds(self, basis: StatusInputs, pull: Pull) -> bool:
        client, branch = self._client, pull.base.ref
        settings = self._settings(branch)
        if basis.into != fingerprint(branch) or basis.terms not in ("", terms(pull, settings)):
            return False
        if is_sha(basis.base) and basis.arrived != base_branch(client, branch).version(basis.base):
            return False
        if basis.entries and basis.entries != fingerprint(self._tolerances(branch)[0].entries):
            return False
        return not basis.approvals or basis.approvals == fingerprint(
            sorted(Thread(client, pull, settings.bot_login).granted)
        )

    @contextmanager
    def _going_on(self, what: str) -> Iterator[None]:
        """One failure must not keep the others from their turn, unless GitHub itself is out of reach."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, InputError)
            print(escape.terminal(f"tolbot: {what}: {error if known else repr(error)}"), file=sys.stderr)
            if isinstance(error, ApiError) and not error.refused:
                raise
            self._failures.append(error)
