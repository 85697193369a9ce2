"""`tolbot audit`: finds tolerances that are wider than they need to be."""

from typing import Annotated

import typer

from tolbot.cli import options
from tolbot.model.node_id import NodeId


def audit(
    results: options.ResultsArgument,
    write: Annotated[
        bool, typer.Option("--write", help="Tighten entries that are too wide, and remove stale ones.")
    ] = False,
    code_slack: Annotated[
        bool, typer.Option("--code-slack", help="Also list tolerances in test code that are wider than needed.")
    ] = False,
    tolerances: options.TolerancesOption = None,
    format: options.FormatOption = "text",
) -> None:
    """Find entries to tighten or drop, and checks that catch nothing."""
    from tolbot.judge.audit import audit as auditing
    from tolbot.judge.audit.reach import file_of
    from tolbot.model.findings import Report
    from tolbot.model.tolerances import Tolerances
    from tolbot.model.tolerances_file import load_tolerances, update_tolerances

    runs = options.load_runs(results)
    project = options.find_project(tolerances, runs)
    ran = {NodeId(test.id).file for run in runs for test in run.tests}
    reports: list[Report] = []

    def examine(entries: Tolerances) -> Tolerances:
        # Only in a checkout of the suite does an absent file show that its tests are gone.
        named = {file_of(entry.test) for entry in entries}
        files = set(filter(project.has_file, named)) if ran and all(map(project.has_file, ran)) else None
        report = auditing.audit(runs, entries, code_slack=code_slack, settings=project.settings, files=files)
        reports.append(report)
        if not write or not report.counts.observed:
            return entries
        new = auditing.apply_audit(entries, report)
        before = {entry.key: entry for entry in entries}
        changed = sum(entry != before[entry.key] for entry in new)
        report.notes.append(f"{project.tolerances}: {changed:,} tightened, {len(entries) - len(new):,} removed.")
        return new

    if write:
        update_tolerances(project.tolerances, examine)
    else:
        examine(load_tolerances(project.tolerances))
    arguments = None if write else options.results_arguments(results, tolerances)
    options.show_and_exit(reports[0], format, results=arguments, measured=reports[0].counts.observed > 0)
