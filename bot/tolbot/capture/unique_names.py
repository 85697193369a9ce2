"""Gives each check of a test a unique name, within one process and across the test's child processes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tolbot.capture.comparison import Comparison
from tolbot.capture.sites.locate import Site


class Name(NamedTuple):
    """A check's name, and the name that it used to have."""

    current: str
    # Another name under which entries match the check. See `Check.former`.
    former: str | None


class NameSite(NamedTuple):
    """The two ways to name a check, and the text of the assertion that both names start with."""

    text: str
    # The text with an ordinal in order of execution, and the text with its place in the source.
    by_order: str
    by_source: str


class Names:
    """Assigns names to the checks of one test.

    A second assertion with the same text, or another tolerance in a loop, gets an ordinal. Each process counts by
    itself, so two processes can give one name to different lines. Such checks are named by their place in the source.
    """

    def __init__(self) -> None:
        # Names that are already in use, as in entries. They show which checks must be named by their source.
        self.known: list[str] = []
        self._names: dict[tuple[object, ...], Name] = {}
        self._sites: dict[str, tuple[Site, str, str, int]] = {}
        self._uses: Counter[object] = Counter()

    def of(self, site: Site, comparison: Comparison) -> Name:
        key = (site, comparison.item, comparison.code)
        if key not in self._names:
            self._names[key] = self._new(site, "".join(f"[{step!r}]" for step in comparison.item))
        return self._names[key]

    def places(self) -> dict[str, NameSite]:
        """Returns both ways to name each check, keyed by its current name."""
        return {name: _place(*found) for name, found in self._sites.items()}

    def _new(self, site: Site, item: str) -> Name:
        text = site.name + item
        found = site, text, _numbered(text, self._count(text)), self._count((site, item))
        former = site.former and _numbered(site.former + item, self._count(site.former + item))
        name = Name(found[2], former)
        if any(known.startswith(f"{text} in ") for known in self.known):
            name = Name(_place(*found).by_source, former or name.current)
        self._sites[name.current] = found
        return name

    def _count(self, use: object) -> int:
        self._uses[use] += 1
        return self._uses[use]


def ambiguous_texts(processes: Iterable[Mapping[str, NameSite]]) -> set[str]:
    """Returns the assertion texts for which one name refers to different lines in these processes."""
    lines: dict[tuple[str, str], set[str]] = defaultdict(set)
    for place in (place for places in processes for place in places.values()):
        lines[place.text, place.by_order].add(place.by_source)
    return {text for (text, _), found in lines.items() if len(found) > 1}


def _place(site: Site, text: str, by_order: str, ordinal_at_site: int) -> NameSite:
    return NameSite(text, by_order, _numbered(f"{text} in {site.place()}", ordinal_at_site))


def _numbered(text: str, ordinal: int) -> str:
    return text if ordinal == 1 else f"{text} #{ordinal}"
