"""Places in source code."""

from msgspec import Struct

from tolbot.model.stats import Count


class SourceSpan(Struct, frozen=True):
    """Each end is a line and a column in UTF-8 bytes, as in `ast`. `text` shows whether an edit still fits."""

    file: str
    start: tuple[Count, Count]
    end: tuple[Count, Count]
    text: str

    @property
    def line(self) -> int:
        return self.start[0]


class Opening(Struct, frozen=True, array_like=True):
    """A comparator's call that leaves part of its tolerance at the default. An argument can go before its `)`."""

    file: str
    start: tuple[Count, Count]
    end: tuple[Count, Count]
    # The CRC-32 of the call as `ast.unparse` spells it, in UTF-8. It shows whether an edit still fits.
    checksum: Count
    # The keyword to add, for each component that the call doesn't give.
    keywords: dict[str, str]


class Remedy(Struct, frozen=True):
    """The first line to change, and what to do there and at any other line."""

    file: str
    line: Count
    text: str


class Parting(Struct, frozen=True):
    """Where two sides first differ. `module` is the path in `named_modules()`, if any."""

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
