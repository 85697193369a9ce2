"""Progress on standard error: a bar on a terminal, and a line now and then in a CI log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with the number done, the total, and a remark.
Update = Callable[[int, int, str], None]
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(title: str) -> Iterator[Update]:
    """Yields a function with which to report progress."""
    if not sys.stderr.isatty():
        yield _lines(title)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, remark: bar.update(task, completed=done, total=total or None, description=remark)


def _lines(title: str) -> Update:
    """Returns an `Update` that prints a line at intervals, and one at the end."""
    printed, when = "", -float(_SECONDS_BETWEEN_LINES)

    def update(done: int, total: int, remark: str) -> None:
        nonlocal printed, when
        line = f"{title}: {done}/{total} {remark}".rstrip()
        if total and line != printed and (done == total or time.monotonic() - when >= _SECONDS_BETWEEN_LINES):
            printed, when = line, time.monotonic()
            print(line, file=sys.stderr, flush=True)

    return update
