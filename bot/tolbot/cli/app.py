"""Assembles the commands."""

import gc
import sys
from typing import Annotated

import typer

from tolbot import __version__
from tolbot.cli import github
from tolbot.cli.apply import apply
from tolbot.cli.audit import audit
from tolbot.cli.check import check
from tolbot.cli.doctor import doctor
from tolbot.cli.exits import ending_cleanly
from tolbot.cli.init import init
from tolbot.cli.merge import merge
from tolbot.cli.run import run
from tolbot.cli.triage import triage

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(run)
app.command()(check)
app.command()(apply)
app.command()(merge)
app.command()(audit)
app.command()(triage)
app.command()(init)
app.command()(doctor)
app.add_typer(github.app, name="github")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tolbot {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tell rounding from bugs in PyTorch tests, and keep tolerances under review.

    Exit codes: 0 nothing to act on, 1 findings that block, 2 bad usage or input, 3 nothing could be measured.
    """


def main() -> None:
    # A short command spends most of its time on imports, which make no garbage. So collect rarely, and not at exit.
    gc.set_threshold(100_000)
    try:
        with ending_cleanly():
            app(prog_name="tolbot")
    finally:
        # Native libraries that come with torch must be freed at exit: Triton reports each object that is left.
        if "torch" not in sys.modules:
            gc.freeze()
