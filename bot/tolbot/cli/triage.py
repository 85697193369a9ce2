"""`tolbot triage`: findings from a CI log or JUnit XML."""

import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from tolbot.cli.options import FormatOption, show, show_and_exit
from tolbot.model.errors import InputError, NothingMeasuredError


def triage(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Logs or JUnit XML. - reads standard input.")],
    format: FormatOption = "text",
    device: Annotated[str | None, typer.Option(help="The device that ran the tests, such as cuda or npu.")] = None,
    chip: Annotated[str | None, typer.Option(help="Its chip, such as a100.")] = None,
    mode: Annotated[Literal["strict", "tf32", "emulated-tf32"] | None, typer.Option(help="Its precision mode.")] = None,
) -> None:
    """Read failures from a CI log or JUnit XML, and propose an unverified tolerance where rounding is possible."""
    from tolbot.triage import pipeline as judge
    from tolbot.triage.logs.read import load_log, read_log
    from tolbot.triage.scopes import ScopeOverrides

    overrides = ScopeOverrides(
        _validated("--device", device, r"[a-z]+", "cuda"), _validated("--chip", chip, r"[a-z0-9_.*-]+", "a100"), mode
    )
    paths = dict.fromkeys(logs)
    if Path("-") in paths and not sys.stdin:
        raise InputError("stdin: is closed. Pipe a log to `-`, or name a file.")
    report = judge.triage(
        [read_log(sys.stdin.buffer, "stdin") if p == Path("-") else load_log(p) for p in paths], overrides
    )
    if report.findings or report.verdict == "pass":
        show_and_exit(report, format)
    if format != "text":
        show(report, format)
    raise NothingMeasuredError(" ".join(report.notes))


def _validated(option: str, value: str | None, pattern: str, example: str) -> str | None:
    """Returns an option's value in lower case, after checking it against `pattern`."""
    if value is not None and not re.fullmatch(pattern, value.lower()):
        raise InputError(f"{option} {value!r}: is not a name that an entry can hold. Give one such as {example}.")
    return value and value.lower()
