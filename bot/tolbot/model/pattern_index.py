"""Finds the patterns that match a text without trying them all."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from tolbot.model import patterns

_MAX_SHARING_A_PREFIX = 16
_FRAGMENT_LENGTH = 6


class PatternIndex:
    """An index of patterns by their literal prefix or, where many share a prefix, by their rarest fragment."""

    def __init__(self, known: Iterable[str]) -> None:
        self._by_start: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._by_fragment: dict[str, list[str]] = defaultdict(list)
        start_of = {pattern: patterns.pieces(pattern)[0] for pattern in known}
        sharing = Counter(start_of.values())
        crowded = {
            pattern: _inner_fragments(pattern)
            for pattern, start in start_of.items()
            if sharing[start] > _MAX_SHARING_A_PREFIX
        }
        frequency = Counter(fragment for fragments in crowded.values() for fragment in fragments)
        for pattern, start in start_of.items():
            if fragments := crowded.get(pattern):
                self._by_fragment[min(fragments, key=frequency.__getitem__)].append(pattern)
            else:
                self._by_start[len(start)][start].append(pattern)

    def matching(self, text: str) -> list[str]:
        """Returns the indexed patterns that match `text`."""
        likely = [pattern for size, table in self._by_start.items() for pattern in table.get(text[:size], ())]
        if self._by_fragment:
            likely += [pattern for fragment in _fragments(text) for pattern in self._by_fragment.get(fragment, ())]
        return [pattern for pattern in dict.fromkeys(likely) if patterns.matches(pattern, text)]


def _inner_fragments(pattern: str) -> list[str]:
    """Returns the fragments of the literal text after the pattern's first wildcard."""
    return [fragment for piece in patterns.pieces(pattern)[1:] for fragment in _fragments(piece)]


def _fragments(text: str) -> list[str]:
    """Returns every substring of `_FRAGMENT_LENGTH` characters."""
    return [text[start : start + _FRAGMENT_LENGTH] for start in range(len(text) - _FRAGMENT_LENGTH + 1)]
