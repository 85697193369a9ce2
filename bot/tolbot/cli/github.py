"""`tolbot github`: the commands that the workflows call."""

from pathlib import Path
from typing import Annotated

import typer

from tolbot.cli.options import find_project, load_runs
from tolbot.model.errors import InputError

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Commands for the workflows. Reads GITHUB_TOKEN, GITHUB_REPOSITORY, GITHUB_API_URL and GITHUB_EVENT_PATH.",
)
BaseOption = Annotated[
    list[Path] | None, typer.Option("--base", metavar="RESULTS", help="Results of the base branch. May be repeated.")
]
HtmlOption = Annotated[Path | None, typer.Option("--html", metavar="FOLDER", help="Write the HTML report here.")]


@app.command()
def report(
    results: Annotated[
        list[Path] | None, typer.Argument(metavar="[RESULTS]...", help="Report these, not the workflow's artifacts.")
    ] = None,
    pr: Annotated[int | None, typer.Option(metavar="N", min=1, help="The pull request, if not the event's.")] = None,
    base: BaseOption = None,
    html_dir: HtmlOption = None,
    wait_for_attempt: Annotated[
        int, typer.Option(metavar="N", min=0, help="First wait, up to an hour, for this attempt of the run to end.")
    ] = 0,
) -> None:
    """Judge a pull request, then write its one comment and its commit status.

    With RESULTS, the exit code is 1 if a finding blocks. Without, only the status carries the verdict.
    """
    from tolbot.github import events
    from tolbot.github.api import actions
    from tolbot.github.pulls.assess import ResultFiles
    from tolbot.github.pulls.reconcile import await_attempt, reconcile

    if base and not results:
        raise InputError("--base: goes with RESULTS. Give both, or neither.")
    result_files = ResultFiles(load_runs(results), load_runs(base or [])) if results else None
    client = actions.connect()
    number = pr or events.pull_number_of(event := actions.event())
    if number is None:
        if result_files:
            raise InputError(events.NO_PULL)
        return events.report_on_event(client, event, html_dir)
    if wait_for_attempt:
        await_attempt(client, number, wait_for_attempt)
    assessment = reconcile(client, number, html_dir, result_files)
    raise typer.Exit(1 if result_files and assessment and assessment.report.verdict == "fail" else 0)


@app.command()
def command(html_dir: HtmlOption = None) -> None:
    """Answer the command in the event's comment."""
    from tolbot.github import events
    from tolbot.github.api import actions

    events.answer_comment(actions.connect(), actions.event(), html_dir)


@app.command()
def nightly() -> None:
    """Start a run of the accuracy workflow on the default branch, unless its settings turn that off."""
    from tolbot.github.api import actions
    from tolbot.github.results.revisions import settings_at

    client = actions.connect()
    if settings_at(client, client.repo.default_branch or "HEAD")[0].nightly:
        client.dispatch("")
        print(f"Started {client.project.workflow()} on the default branch.")
    else:
        print("The settings have `nightly = false`, so nothing was started.")


@app.command()
def plan(
    filters: Annotated[
        bool, typer.Option("--filters", help="Give no jobs if the base branch's filters skip the pull request.")
    ] = False,
) -> None:
    """Print one job for each target and shard, and set them as the step's output `jobs`."""
    from tolbot.github import jobs
    from tolbot.github.api import actions

    matrix = jobs.plan(find_project(None).settings)
    if filters and jobs.is_skipped(actions.connect()):
        matrix = "[]"
    actions.set_output("jobs", matrix)
    print(matrix)


@app.command()
def base(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to save the results, one file per shard.")],
    target: Annotated[
        str | None, typer.Option(metavar="T", help="The target whose results to fetch. Default: all, a folder each.")
    ] = None,
) -> None:
    """Fetch the base branch's results for the pull request under test, or on a branch its scores' history."""
    from tolbot.github import jobs
    from tolbot.github.api import actions

    jobs.fetch_base(actions.connect(), actions.require("GITHUB_SHA"), target, out)


@app.command()
def annotate(results: Annotated[Path, typer.Argument(metavar="RESULTS")], base: BaseOption = None) -> None:
    """Write one runner's findings as its job summary, and as annotations on the failing lines."""
    from tolbot.github import jobs
    from tolbot.model.tolerances_file import load_tolerances

    project = find_project(None)
    jobs.annotate(load_runs([results])[0], load_runs(base or []), load_tolerances(project.tolerances), project.settings)


@app.command()
def audit(run: Annotated[int, typer.Option(metavar="ID", envvar="GITHUB_RUN_ID", help="The workflow run.")]) -> None:
    """Write the audit of a workflow run's results as the job summary."""
    from tolbot.github import jobs
    from tolbot.github.api import actions

    jobs.audit_run(actions.connect(), run)
