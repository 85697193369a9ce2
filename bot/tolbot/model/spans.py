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


class Edit(Struct, frozen=True):
    """A change to one number in test code."""

    file: str
    line: int
    old: str
    new: str
