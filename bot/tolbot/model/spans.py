"""Places in source code."""

from msgspec import Struct

from tolbot.model.stats import Count


class SourceSpan(Struct, frozen=True):
    """A range of source code. Each end is a line and a column in UTF-8 bytes, as in `ast`.

    `text` is what the range held, which shows whether an edit still applies.
    """

    file: str
    start: tuple[Count, Count]
    end: tuple[Count, Count]
    text: str

    @property
    def line(self) -> int:
        return self.start[0]


class Remedy(Struct, frozen=True):
    """A fix in the code: the first line to change, and what to do there and at any other line."""

    file: str
    line: Count
    text: str
    # That line's code.
    source: str | None = None


class Parting(Struct, frozen=True):
    """The place where the two sides first differ. `module` is the path in `named_modules()`, if any."""

    module: str | None
    file: str
    line: Count

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.module, f"{self.file}:{self.line}")))


class Edit(Struct, frozen=True):
    """A change to one number in test code."""

    file: str
    line: int
    old: str
    new: str
