"""The steps of the accuracy workflow. None of them writes to GitHub."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tolbot.github.api import actions
from tolbot.github.api.names import runner_of
from tolbot.github.api.objects import BRANCH_EVENTS
from tolbot.judge.edits.python_source import is_project_python
from tolbot.judge.pipeline import judge
from tolbot.model.causes import Subject
from tolbot.model.errors import InputError
from tolbot.model.results import Results
from tolbot.model.results_file import save_results
from tolbot.model.settings import Settings
from tolbot.model.tolerances import Tolerances
from tolbot.report import escape, phrases
from tolbot.report.groups import Group, groups_of
from tolbot.report.markdown import render_markdown

if TYPE_CHECKING:
    from tolbot.github.api.client import Client

MAX_JOBS = 256
MAX_ANNOTATIONS = 10


def plan(settings: Settings) -> str:
    """Returns the job matrix as JSON: one job for each target and shard."""
    jobs = []
    for name, target in settings.targets.items():
        common = {"target": name, "device": target.device, "shards": target.shards, **runner_of(name, target)._asdict()}
        jobs += [{**common, "shard": index + 1} for index in range(target.shards)]
    if not jobs:
        raise InputError("pyproject.toml: has no [tool.tolbot.targets]. Add one with `tolbot init --target cpu`.")
    if len(jobs) > MAX_JOBS:
        raise InputError(f"pyproject.toml: has {len(jobs)} shards in all, and GitHub runs {MAX_JOBS}. Use fewer.")
    return json.dumps(jobs)


def is_skipped(client: "Client") -> bool:
    """Returns whether the base branch's filters skip the event's pull request.

    If GitHub doesn't answer, it is measured.
    """
    from tolbot.github.api.connection import ApiError
    from tolbot.github.pulls.filters import why_skipped
    from tolbot.github.results.revisions import settings_at

    if (event_pull := actions.event().pull_request) is None:
        return False
    try:
        # A re-run gets the first attempt's event, in which it may still be a draft.
        pull = client.pull(event_pull.number)
        skip = why_skipped(client, pull, settings_at(client, pull.base.ref)[0])
    except ApiError as error:
        print(f"tolbot: the filters could not be applied: {error}", file=sys.stderr)
        return False
    if skip:
        print(f"{skip.value[1]}.", file=sys.stderr)
    return skip is not None


def fetch_base(client: "Client", merge: str, target: str | None, folder: Path) -> None:
    """Saves the base branch's results in `folder`, one file for each shard.

    `merge` is the merge commit under test. A run of a branch itself gets only its scores' history. Without `target`,
    each target gets a subfolder. The tests run with or without a base, so an API error is only a warning.
    """
    from tolbot.github.api.connection import ApiError
    from tolbot.github.results.base import base_branch
    from tolbot.github.results.revisions import settings_at

    pull = actions.event().pull_request
    if not (pull.base if pull else os.environ.get("GITHUB_EVENT_NAME") in BRANCH_EVENTS):
        raise InputError("GITHUB_EVENT_PATH: holds no pull request. Run this step on pull_request or push.")
    try:
        if pull is None or pull.base is None:
            return _fetch_history(client, merge, target, folder)
        commit = client.commit(merge)
        parent = commit.parents[0].sha if commit and len(commit.parents) == 2 else pull.base.sha
        targets = [target] if target else list(settings_at(client, parent)[0].targets)
        base = base_branch(client, pull.base.ref).results(parent, targets)
    except ApiError as error:
        return print(f"tolbot: the base's results could not be fetched: {error}", file=sys.stderr)
    for results in base.results:
        save_results(folder / ("" if target else results.run.target) / f"{results.run.shard[0]}.json", results)
    commits = ", ".join(sorted({sha[:7] for sha in base.commits.values()}))
    return print(f"Fetched the results of {commits}." if commits else "The base has no results yet.")


def _fetch_history(client: "Client", commit: str, target: str | None, folder: Path) -> None:
    """Saves the history of each target's scores, as results that hold no test."""
    from tolbot.github.results.base import base_branch
    from tolbot.github.results.revisions import settings_at
    from tolbot.github.results.score_history import latest_history

    branch = base_branch(client, actions.require("GITHUB_REF_NAME"))
    for name in [target] if target else settings_at(client, commit)[0].targets:
        if results := latest_history(branch, commit, name):
            save_results(folder / ("" if target else name) / "1.json", results)
            print(f"Fetched the history of {phrases.plural(len(results.history), 'score')} on {name}.")


def annotate(results: Results, base: Sequence[Results], tolerances: Tolerances, settings: Settings) -> None:
    """Writes one runner's findings as its job summary, and as an annotation for each group.

    Only a job of the pull request's own run can put annotations on its diff.
    """
    report = judge([results], tolerances, base=base, settings=settings, alone=True)
    project = actions.project()
    footer = f"This is one runner's view, before approvals. The `{project.status}` status has the verdict."
    actions.add_summary(render_markdown(report, footer=footer, limit=actions.SUMMARY_BYTES))
    first_on_line: dict[tuple[str, int], Group] = {}
    for group in groups_of(report):
        lead = group.lead
        # An installed package's file has a relative path too.
        lines = [(p.file, p.line) for p in lead.places[:1] if is_project_python(p.file) and os.path.isfile(p.file)]
        lines += [(lead.file, lead.line)] if lead.file and lead.line else []
        if lead.blocking and lines:
            first_on_line.setdefault(lines[0], group)
    for (file, line), group in list(first_on_line.items())[:MAX_ANNOTATIONS]:
        lead = group.lead
        is_warning = lead.cause.traits.subject is Subject.CHANGE and not phrases.hides_a_failure(lead)
        more = f" and {phrases.plural(group.tests - 1, 'more test')}" if group.tests > 1 else ""
        change = "".join(f" {name} {before} → {after}." for name, before, after in phrases.changes(lead))
        texts = (*(place.text for place in lead.places), f"{lead.test or ''}{more}", lead.message + change)
        actions.annotate(
            "warning" if is_warning else "error",
            "\n".join(map(escape.terminal, texts)),
            file=escape.terminal(project.path(file)),
            line=line,
            title=escape.terminal(f"{results.run.target}: {phrases.cause(lead)}"),
        )


def audit_run(client: "Client", run_id: int) -> None:
    """Audits the tolerances against a workflow run's results, and writes the audit as the job summary."""
    from tolbot.github.results.missing_results import collect_results
    from tolbot.github.results.revisions import settings_at, tolerances_at
    from tolbot.judge.audit.audit import audit

    run = client.run(run_id)
    settings, settings_problem = settings_at(client, run.head_sha)
    collected = collect_results(client, run, settings)
    tolerances, problem = tolerances_at(client, run.head_sha)
    if why := problem or settings_problem:
        raise InputError(why)
    absent = sorted(settings.targets.keys() - {r.run.target for r in collected.results})
    report = audit(collected.results, tolerances, settings=settings)
    report.notes[:0] = [
        *collected.problems,
        *(f"{target} sent no results, so it was not audited." for target in absent),
    ]
    footer = "`tolbot audit RESULTS... --write` tightens and removes entries." if report.findings else ""
    actions.add_summary(render_markdown(report, footer=footer, limit=actions.SUMMARY_BYTES))
    print(f"Audit: {phrases.headline(report)}.")
