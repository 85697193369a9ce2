"""`tolbot apply`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tolbot.cli import options

if TYPE_CHECKING:
    from tolbot.model.entries import Entry
    from tolbot.model.findings import Report


def apply(
    results: options.ResultsArgument,
    only: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Write only this finding's offer. Repeat for each.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why the tolerance is right.")] = None,
    tolerances: options.TolerancesOption = None,
) -> None:
    """Write suggestions into tolerances.json. A candidate needs --only and --reason."""
    from tolbot.judge.choosing import choose, entries_for
    from tolbot.judge.judging import judge
    from tolbot.model.tolerances import Tolerances
    from tolbot.model.tolerances_file import update_tolerances

    runs = options.load_runs(results)
    project = options.find_project(tolerances, runs, must_exist=False)
    lines: list[str] = []

    # Judged under the file's lock, so that what another `apply` has just written counts.
    def change(old: Tolerances) -> Tolerances:
        report = judge(runs, old, settings=project.settings, alone=True)
        entries = entries_for(choose(report, only or (), reason), reason)
        new = old.changed(put=entries)
        after = judge(runs, new, settings=project.settings, alone=True) if entries else report
        lines.extend(_summary(entries, after, str(project.tolerances)))
        return new

    update_tolerances(project.tolerances, change)
    options.say(lines)


def _summary(entries: "list[Entry]", after: "Report", path: str) -> list[str]:
    from tolbot.report.wording import plural

    lines = [" ".join(filter(None, (entry.test, entry.check))) + f": {entry.tolerance}" for entry in entries]
    written = plural(len(entries), "entry", "entries")
    lines.append(f"Wrote {written} to {path}." if entries else f"There is no suggestion to write; {path} is unchanged.")
    if left := [finding for finding in after.findings if finding.blocking]:
        lines.append(f"Still open: {plural(len(left), 'finding')}. See `tolbot check`.")
    if any(finding.candidate for finding in left):
        lines.append("A candidate is written only with --only ID and --reason TEXT.")
    return lines
