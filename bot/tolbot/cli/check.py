"""`tolbot check`: judges results files without running any test."""

from pathlib import Path
from typing import Annotated

import typer

from tolbot.cli import options


def check(
    results: options.ResultsArgument,
    base: Annotated[
        list[Path] | None, typer.Option(metavar="RESULTS", help="The base branch's results. Repeat for each file.")
    ] = None,
    base_tolerances: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The base branch's tolerances.json.")
    ] = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A target that must have reported. Repeat for each.")
    ] = None,
    tolerances: options.TolerancesOption = None,
    format: options.FormatOption = "text",
) -> None:
    """Judge results against tolerances.json, and against the base branch."""
    from tolbot.judge.pipeline import judge
    from tolbot.model.tolerances_file import load_tolerances

    runs = options.load_runs(results)
    project = options.find_project(tolerances, runs)
    entries = load_tolerances(project.tolerances)
    base_entries = None
    if base_tolerances:
        same = options.same_content(options.require_existing(base_tolerances), project.tolerances)
        base_entries = entries if same else load_tolerances(base_tolerances)
    report = judge(
        runs,
        entries,
        base=options.load_runs(base) if base else None,
        base_tolerances=base_entries,
        targets=target or (),
        settings=project.settings,
    )
    measured = bool(report.counts.observed or report.counts.failed)
    options.show_and_exit(report, format, results=options.results_arguments(results, tolerances), measured=measured)
