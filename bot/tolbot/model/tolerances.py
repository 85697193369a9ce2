"""A set of entries, and which of them governs a check."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from tolbot.model import patterns
from tolbot.model.entries import Entry, Scope, Tolerance
from tolbot.model.errors import InputError
from tolbot.model.pattern_index import PatternIndex

FILE_NAME = "tolerances.json"
# Ties are looked for in pairs when a file is read. Larger groups are left to `resolve`, which misses none.
_LARGEST_GROUP_TO_PAIR = 64


class Resolution(NamedTuple):
    """The tolerance in force for a check, and the entry that sets it, if one does.

    A `suspended` entry matches the check, but was written for other parameters or for another tolerance in the code.
    """

    tolerance: Tolerance
    entry: Entry | None = None
    suspended: Entry | None = None


class Tolerances:
    """The entries of one `tolerances.json`, indexed by test. Duplicate scopes and certain ties are refused."""

    def __init__(self, entries: Iterable[Entry] = (), source: str = FILE_NAME, lines: Sequence[int] = ()) -> None:
        self.entries = tuple(entries)
        self.source = source
        self._lines = lines
        self._exact: dict[str, list[Entry]] = defaultdict(list)
        self._by_pattern: dict[str, list[Entry]] = defaultdict(list)
        self._last: tuple[str | None, list[Entry]] = (None, [])
        seen: dict[object, Entry] = {}
        for entry in self.entries:
            if (first := seen.setdefault(entry.key, entry)) is not entry:
                raise InputError(f"{self.place(entry)}: has the same scope as {self.place(first)}. Keep one of them.")
            start, *rest = patterns.pieces(entry.test)
            (self._by_pattern[entry.test] if rest else self._exact[start]).append(entry)
        self._patterns = PatternIndex(self._by_pattern)
        self._refuse_certain_ties()

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def place(self, entry: Entry) -> str:
        """Returns the entry's file, line and index, for an error message."""
        index = next(index for index, other in enumerate(self.entries) if other is entry)
        line = f":{self._lines[index]}" if self._lines else ""
        return f"{self.source}{line} (entries[{index}])"

    def for_test(self, test: str) -> list[Entry]:
        """Returns the entries whose `test` matches this id. The last answer is cached."""
        last = self._last
        if last[0] != test:
            matched = (entry for pattern in self._patterns.matching(test) for entry in self._by_pattern[pattern])
            found = [*self._exact.get(test, ()), *matched]
            last = self._last = (test, found)
        return last[1]

    def resolve(self, scope: Scope, code: Tolerance, parameters: str | None = None) -> Resolution:
        """Finds the tolerance in force for a check whose code asks for `code`, in a test with these `parameters`."""
        matching = [
            entry
            for entry in self.for_test(scope.test)
            if entry.waive is None and entry.tolerance.same_rule(code) and entry.reaches(scope)
        ]
        if not matching:
            return Resolution(code)
        best = matching
        if len(matching) > 1:
            ranks = [(entry.precedence, entry.reaches(scope._replace(former=None))) for entry in matching]
            top = max(ranks)
            best = sorted((entry for entry, rank in zip(matching, ranks, strict=True) if rank == top), key=sort_key)
        for other in best[1:]:
            if other.tolerance != best[0].tolerance:
                raise self._tie(best[0], other, scope.test)
        for entry in best:
            if entry.matches_parameters(parameters) and (entry.replaced is None or entry.replaced.same_as(code)):
                return Resolution(entry.tolerance, entry)
        return Resolution(code, suspended=best[0])

    def waiver(self, scope: Scope, cause: str) -> Entry | None:
        """Returns an entry that waives `cause` in this scope, if there is one."""
        return next((e for e in self.for_test(scope.test) if e.waive == cause and e.reaches(scope)), None)

    def with_changes(self, put: Iterable[Entry] = (), drop: Iterable[Entry] = ()) -> "Tolerances":
        """Returns a copy without `drop`, in which `put` is added or replaces the entries of the same scope."""
        entries = {entry.key: entry for entry in self.entries}
        for entry in drop:
            entries.pop(entry.key, None)
        entries.update((entry.key, entry) for entry in put)
        return Tolerances(sorted(entries.values(), key=sort_key), self.source)

    def _refuse_certain_ties(self) -> None:
        """Raises if two entries for the same `test` conflict in a scope that no entry of higher precedence covers."""
        groups: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if entry.waive is None:
                groups[entry.test].append(entry)
        for group in groups.values():
            for first, second in combinations(group if len(group) <= _LARGEST_GROUP_TO_PAIR else (), 2):
                shared = _overlap(first, second)
                if shared and not any(e.precedence > first.precedence and e.reaches(shared) for e in group):
                    raise self._tie(first, second, first.test)

    def _tie(self, first: Entry, second: Entry, test: str) -> InputError:
        return InputError(
            f"{self.place(first)} and {self.place(second)} tie for {test} with different values. "
            "Add a scope field to one of them, or remove one."
        )


def _overlap(first: Entry, second: Entry) -> Scope | None:
    """Returns the scope in which two entries of equal precedence ask for different tolerances, or None."""
    if (
        not first.tolerance.same_rule(second.tolerance)
        or first.precedence != second.precedence
        or first.tolerance == second.tolerance
    ):
        return None
    pairs = list(zip(first.scope[1:], second.scope[1:], strict=True))
    if any(mine and theirs and mine != theirs for mine, theirs in pairs):
        return None
    return Scope(first.test, *(mine or theirs for mine, theirs in pairs))


def sort_key(entry: Entry) -> tuple[str, ...]:
    return (*(field or "" for field in entry.scope), entry.waive or "")
