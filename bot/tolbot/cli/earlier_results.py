"""Invalidates the results that an earlier run left in `--out`, before anything can refuse or kill this run."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from tolbot.model.errors import InputError

DEFAULT_OUT = "tolbot-results.json"


def void_earlier_results(args: Sequence[str]) -> None:
    """Replaces the results in the `--out` file of these `tolbot run` arguments with a record of an unfinished run.

    It reads the arguments leniently, since the real parser gives up at the first bad one.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--out", nargs="?", default=DEFAULT_OUT)
    parser.add_argument("--base", nargs="?", action="append", default=[])
    tolbot_args = args[: args.index("--")] if "--" in args else args
    given = parser.parse_known_args(tolbot_args)[0]
    if "--help" in tolbot_args or not given.out or not os.path.isfile(given.out):
        return
    if os.path.realpath(given.out) in {os.path.realpath(path) for path in given.base if path}:
        return  # An input is never touched. The run refuses to start.
    if _holds_results(Path(given.out)):
        _void(Path(given.out))


def _holds_results(path: Path) -> bool:
    """Returns whether the file is a results file.

    Its marker key is first as written, and last once a tool has sorted the keys.
    """
    with path.open("rb") as file:
        head = file.read(256)
        file.seek(max(path.stat().st_size - 256, 0))
        return b'"tolbot_results"' in (head + file.read()).replace(b"\0", b"")


def _void(path: Path) -> None:
    from tolbot.model.results import Results, Run
    from tolbot.model.results_file import save_results

    problem = "It was refused or stopped before its first test. Run it again."
    try:
        save_results(path, Results(complete=False, problem=problem, run=Run(target="unknown", mode="strict"), tests=[]))
    except InputError:
        os.truncate(path, 0)  # This needs no space, and no right to the folder.
