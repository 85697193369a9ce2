"""Gives each check of a test a name of its own, in one process and across the test's child processes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tolbot.capture.comparison import Comparison
from tolbot.capture.sites.locate import Site


class Name(NamedTuple):
    current: str
    # What entries may call the check as well. See `Check.former`.
    former: str | None


class NameSite(NamedTuple):
    """Both ways to name a check, and the text of the assertion that they start with."""

    text: str
    # With an ordinal for its turn in the process, and with its place in the source.
    by_turn: str
    by_source: str


class Names:
    """Another assertion of the same text, or another tolerance in a loop, gets an ordinal.

    Each process counts by itself, so two can give one name to different lines. Those are named by their source.
    """

    def __init__(self) -> None:
        # Names that are in use already, as in entries. They tell which texts go by their source.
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


def told_apart(processes: Iterable[Mapping[str, NameSite]]) -> set[str]:
    """Returns the texts for which one name stands for different lines in these processes."""
    lines: dict[tuple[str, str], set[str]] = defaultdict(set)
    for place in (place for places in processes for place in places.values()):
        lines[place.text, place.by_turn].add(place.by_source)
    return {text for (text, _), found in lines.items() if len(found) > 1}


def _place(site: Site, text: str, by_turn: str, at_site: int) -> NameSite:
    return NameSite(text, by_turn, _numbered(f"{text} in {site.place()}", at_site))


def _numbered(text: str, ordinal: int) -> str:
    return text if ordinal == 1 else f"{text} #{ordinal}"
