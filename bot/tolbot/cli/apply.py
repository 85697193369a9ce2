"""`tolbot apply`: writes suggested tolerances into tolerances.json, or into test code."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tolbot.cli import options
from tolbot.model.errors import InputError
from tolbot.model.node_id import NodeId

if TYPE_CHECKING:
    from tolbot.model.entries import Entry
    from tolbot.model.findings import Report
    from tolbot.model.results import Results
    from tolbot.model.setting_values import Settings
    from tolbot.model.tolerances import Tolerances


def apply(
    results: options.ResultsArgument,
    only: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Write only this finding's tolerance. May be repeated.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Why the tolerance is right.")] = None,
    in_code: Annotated[
        bool, typer.Option("--in-code", help="Change the numbers in test code, instead of writing entries.")
    ] = False,
    base: Annotated[
        list[Path] | None,
        typer.Option(metavar="RESULTS", help="The base's results, to move entries and judge scores. May be repeated."),
    ] = None,
    tolerances: options.TolerancesOption = None,
) -> None:
    """Write suggestions into tolerances.json, or into test code. A candidate needs --only and --reason."""
    from tolbot.judge.edits.select_offers import entries_for, select_findings
    from tolbot.judge.pipeline import judge
    from tolbot.model.tolerances_file import update_tolerances

    if in_code and reason is not None:
        raise InputError("--in-code writes only verified tolerances, and records no reason. Leave out --reason.")
    runs, bases = options.load_runs(results), options.load_runs(base or ())
    project = options.find_project(tolerances, runs, must_exist=False)
    # Results name files from pytest's root folder, which holds the project's own tolerances.json.
    root = (options.find_project(None, runs) if tolerances and (in_code or base) else project).tolerances.parent
    lines: list[str] = []

    # Judged under the file's lock, so that what another `apply` has just written counts.
    def change(old: "Tolerances") -> "Tolerances":
        moved = _move_entries(old, runs, bases, root, project.settings, lines) if bases else old
        report = judge(runs, moved, settings=project.settings, alone=True, history=bases)
        if in_code:
            lines.extend(_edit_test_code(report, only or (), runs, root, moved))
            return moved
        entries = entries_for(select_findings(report, only or (), reason), reason)
        new = moved.with_changes(put=entries)
        after = judge(runs, new, settings=project.settings, alone=True, history=bases) if entries else report
        arguments = options.results_arguments(results, tolerances)
        lines.extend(_summary(entries, after, str(project.tolerances), arguments, unchanged=moved is old))
        return new

    update_tolerances(project.tolerances, change)
    options.print_lines(lines)


def _move_entries(
    old: "Tolerances",
    runs: "Sequence[Results]",
    bases: "Sequence[Results]",
    root: Path,
    settings: "Settings",
    lines: list[str],
) -> "Tolerances":
    """Returns the tolerances with entries moved to their renamed tests, and appends what was done to `lines`."""
    from tolbot.judge.baseline.moves import apply_moves, find_moves
    from tolbot.judge.core.outcomes import JudgedTest, judge_tests
    from tolbot.judge.coverage import coverage
    from tolbot.report.phrases import plural

    head_runs, base_runs = coverage.by_target(runs), coverage.by_target(bases)
    if head_runs.keys().isdisjoint(base_runs):
        raise InputError(
            f"--base: has results of {', '.join(base_runs)}, not of {', '.join(head_runs)}. Give the same target."
        )
    # The targets on which a test that has no result is really gone, and not merely deselected.
    comparable = {
        target
        for target in head_runs.keys() & base_runs.keys()
        if coverage.is_fully_reported(head_runs[target])
        and _pytest_arguments(head_runs[target]) in ({()}, _pytest_arguments(base_runs[target]))
    }

    def is_gone(judged: JudgedTest) -> bool:
        return judged.key[0] in comparable or not os.path.exists(root / NodeId(judged.test.id).file)

    moves = find_moves(old, judge_tests(runs, None), judge_tests(bases, None), is_gone)
    new, made, refused = apply_moves(old, moves, runs, settings)
    done = set(map(id, made))
    for move in moves:
        route = f"{_entry_name(move.old)} to {_entry_name(move.new)}"
        if id(move) in done:
            lines.append(f"{'Copied' if move.keeps_old else 'Moved'} {route}")
        elif id(move) in refused:
            lines.append(f"Did not move {route}: {refused[id(move)]}.")
        elif not move.keeps_old:
            lines.append(
                f"Did not move {route}: an entry is there already. `tolbot audit --write` removes the old one."
            )
    lines.append(f"Moved {plural(len(made), 'entry', 'entries')}." if made else "No entry was moved.")
    if not comparable:
        lines.append(
            "The runs are partial or differ in pytest's arguments, so only tests of deleted files count as gone."
        )
    return new if made else old


def _pytest_arguments(runs: "Sequence[Results]") -> set[tuple[str, ...]]:
    return {tuple(results.run.args) for results in runs}


def _edit_test_code(
    report: "Report", only: Sequence[str], runs: "Sequence[Results]", root: Path, tolerances: "Tolerances"
) -> Iterator[str]:
    """Changes the tolerances' numbers in the test files, and yields the lines to print."""
    from tolbot.judge.edits.code_edits import Obstacle, edit_code
    from tolbot.judge.edits.python_source import MAX_BYTES
    from tolbot.model import files
    from tolbot.report.phrases import plural

    def read(file: str) -> bytes | None:
        path = root.resolve() / file
        is_regular_file = os.path.isfile(path) and os.path.realpath(path) == str(path)
        with suppress(InputError):
            return files.read_bytes(path, MAX_BYTES) if is_regular_file else None
        return None

    def paths() -> Iterator[str]:
        for folder, folders, names in os.walk(root):
            is_environment = folder != str(root) and ("pyvenv.cfg" in names or "conda-meta" in folders)
            folders[:] = [name for name in folders if not is_environment and not name.startswith(".")]
            yield from (Path(folder, name).relative_to(root).as_posix() for name in names if name.endswith(".py"))

    if unknown := sorted(set(only) - {finding.id for finding in report.findings}):
        raise InputError(f"no finding has the ID {unknown[0][:40]!r}. `tolbot check` lists those that are still open.")
    chosen = [f for f in report.findings if (f.id in only if only else f.suggestion or f.edit)]
    edits = edit_code(chosen, runs, read, paths, tolerances.entries)
    if stale := next((item for item in edits.left if item.obstacle is Obstacle.SOURCE_CHANGED), None):
        raise InputError(stale.message)
    for file, data in edits.files.items():
        files.write_atomically(root / file, data)
    yield from (f"{edit.file}:{edit.line}: {edit.old} is now {edit.new}" for edit, _ in edits.made)
    yield from (f"Left alone: {left.finding.test} {left.finding.check}. {left.message}" for left in edits.left)
    count = f"{plural(len(edits.made), 'number')} in {plural(len(edits.files), 'file')}"
    yield f"Changed {count}." if edits.made else "No number was changed."
    fixed_ids = {finding.id for made in edits.made for finding in made.findings}
    if left := [finding for finding in report.findings if finding.blocking and finding.id not in fixed_ids]:
        yield f"Still open: {plural(len(left), 'finding')}. `tolbot run` lists them."


def _entry_name(entry: "Entry") -> str:
    return " ".join(filter(None, (entry.test, entry.check)))


def _summary(
    entries: "list[Entry]", after: "Report", path: str, arguments: Sequence[str], *, unchanged: bool
) -> list[str]:
    """Returns the lines that say which entries were written, and what is still open in the report `after` them."""
    from tolbot.report.phrases import plural

    lines = [f"{_entry_name(entry)}: {entry.tolerance}" for entry in entries]
    if entries:
        lines.append(f"Wrote {plural(len(entries), 'entry', 'entries')} to {path}.")
    else:
        lines.append(f"There is no suggestion to write{f'; {path} is unchanged' if unchanged else ''}.")
    if left := [finding for finding in after.findings if finding.blocking]:
        lines.append(
            f"Still open: {plural(len(left), 'finding')}. See `{shlex.join(['tolbot', 'check', *arguments])}`."
        )
    if any(finding.edit for finding in left):
        lines.append("An entry can't change a bound such as `assert err < 1e-3`. --in-code changes its number.")
    if any(finding.candidate for finding in left):
        lines.append("A candidate is written only with --only ID and --reason TEXT.")
    return lines
