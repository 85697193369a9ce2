"""The lines that may have caused a finding, and a change to one that makes its sides agree."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from tolbot.model.stats import Count

MAX_SUSPECTS = 3


class Suspect(Struct, frozen=True):
    """A line that may have caused a finding. `module` is the path in `named_modules()`, if any."""

    file: str
    line: Count
    module: str | None
    # A code from `docs/suspects.md` or `docs/against.md`. A plain string, so that any release can read it.
    evidence: str
    text: str
    # The line's code. The runner stores it, since the job that comments has no checkout.
    source: str | None = None


# The best first.
Suspects = Annotated[list[Suspect], Meta(max_length=MAX_SUSPECTS)]


class Repair(Struct, frozen=True):
    """A change to one constant or step with which both sides agree. It was replayed, and is never applied."""

    file: str
    line: Count
    old: str
    new: str


def merged(*lists: Iterable[Suspect]) -> list[Suspect]:
    """Returns the first suspects of these lists, with each line once."""
    by_line: dict[tuple[str, int], Suspect] = {}
    for suspect in (suspect for suspects in lists for suspect in suspects):
        by_line.setdefault((suspect.file, suspect.line), suspect)
    return list(by_line.values())[:MAX_SUSPECTS]
