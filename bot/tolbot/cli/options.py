"""Options and helpers for the commands that read results or print a report."""

import filecmp
import gc
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, NoReturn

import typer

from tolbot.model.errors import InputError, NothingMeasuredError

if TYPE_CHECKING:
    from tolbot.model.findings import Report
    from tolbot.model.results import Results
    from tolbot.model.settings import Settings

Format = Literal["text", "json", "markdown", "html"]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the report.")]
ResultsArgument = Annotated[list[Path], typer.Argument(metavar="RESULTS...", help="Files that `tolbot run` wrote.")]
TolerancesOption = Annotated[
    Path | None, typer.Option("--tolerances", metavar="FILE", help="Use this file, not the project's tolerances.json.")
]


class Project(NamedTuple):
    root: Path
    tolerances: Path
    settings: "Settings"

    def has_file(self, file: str) -> bool:
        return os.path.exists(self.root / file)


def find_project(tolerances: Path | None, runs: "Sequence[Results]" = (), *, must_exist: bool = True) -> Project:
    """Finds the project around the working directory. With `must_exist`, a file given by name has to be there."""
    from tolbot.model.settings import find_root, load_settings
    from tolbot.model.tolerances import FILE_NAME

    root = find_root(Path.cwd())
    if tolerances and must_exist:
        require_existing(tolerances)
    settings = load_settings(root)
    if tolerances:
        return Project(root, tolerances, settings)
    root = _pytest_root(root, runs)
    return Project(
        root, (root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root) / FILE_NAME, settings
    )


def _pytest_root(root: Path, runs: "Sequence[Results]") -> Path:
    """Returns the root folder that pytest had in these runs, since it reads the tolerances.json there.

    Results may be a stranger's, so the folder is never outside `root`.
    """
    roots = sorted({results.run.root for results in runs}) or [""]
    folder = root / roots[0]
    if len(roots) == 1 and "\0" not in roots[0]:
        if os.path.isdir(folder) and folder.resolve().is_relative_to(root.resolve()):
            return folder
        if root.as_posix().endswith(f"/{roots[0]}"):  # The command was given in that folder.
            return root
    print("tolbot: pytest had another root folder. To use the file there, give --tolerances.", file=sys.stderr)
    return root


def require_existing(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path}: does not exist. Check the path.")
    return path


def same_content(first: Path, second: Path) -> bool:
    """Returns whether two files have the same bytes.

    It is False for a pipe, which can be read only once, and for a file that cannot be read.
    """
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def load_runs(paths: Sequence[Path]) -> "list[Results]":
    """Loads each distinct results file once. It turns the garbage collector off for the rest of the command."""
    from tolbot.model.results_file import load_results

    # Results hold millions of objects and no cycles, which the collector would walk again and again.
    gc.disable()
    return [load_results(path) for path in {os.path.realpath(path): path for path in paths}.values()]


def show(report: "Report", format: Format, *, results: Sequence[str] | None = ()) -> None:
    """Prints the report. `results` are the arguments for the follow-up commands that the text format suggests."""
    if format == "text":
        from tolbot.report.terminal import print_report

        print_report(report, results=results)
    else:
        from tolbot.report.render import render

        sys.stdout.flush()
        sys.stdout.buffer.write(render(report, format).encode(errors="replace"))
        sys.stdout.flush()


def print_lines(lines: Iterable[str]) -> None:
    """Prints lines that may hold untrusted text, escaped for the terminal and its encoding."""
    from tolbot.report.escape import terminal

    encoding = sys.stdout.encoding
    for line in lines:
        print(terminal(line).encode(encoding, "replace").decode(encoding))


def show_and_exit(
    report: "Report", format: Format, *, results: Sequence[str] | None = (), measured: bool = True
) -> NoReturn:
    """Prints the report, then exits with 1 if a finding blocks and 0 if none does, or 3 unless `measured`."""
    show(report, format, results=results)
    if not measured:
        raise NothingMeasuredError("nothing was measured: the results hold no check.")
    raise typer.Exit(0 if report.verdict == "pass" else 1)


def results_arguments(results: Sequence[Path], tolerances: Path | None) -> list[str]:
    """Returns the arguments that give a follow-up command the same input."""
    return [*map(str, results), *(["--tolerances", str(tolerances)] if tolerances else [])]
