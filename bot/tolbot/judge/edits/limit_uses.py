"""Proves that a use of a number is the limit of a recorded check.

A check records the statement of its test that leads to it, and the numbers that set its tolerance. If a number has
no more uses from a statement than the run recorded limits for it there, each of those uses is one of the limits.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from tolbot.judge.edits.number_uses import NumberUses, StrayUseError, Use
from tolbot.judge.edits.source_index import Module, Place, SourceIndex, UnreadableFileError
from tolbot.model.checks import Check
from tolbot.model.spans import SourceSpan

# A file, and the first line of a statement in it.
_Statement = tuple[Module, int | None]


class LimitUses:
    """The uses of numbers in test code, matched against the limits that the run recorded."""

    def __init__(self, checks: Iterable[Check], sources: SourceIndex, uses: NumberUses) -> None:
        self._sources, self._uses = sources, uses
        self._in_file: dict[str, list[Check]] = defaultdict(list)
        for check in checks:
            self._in_file[check.file].append(check)
        self.uses_of, self._by_statement = cache(self._uses_of), cache(self._grouped)
        self._checks, self._proved = cache(self._checks_in), cache(self._proved_at)

    def is_limit(self, use: Use) -> bool:
        """Returns whether the use is proved to be the limit of a recorded check.

        It may be another number's limit, as when a test takes another row of the same table.
        """
        return use in self._proved(_first_statement(use))

    def _proved_at(self, statement: _Statement) -> set[Use]:
        """Returns the uses from this statement that are proved to be limits."""
        checks = self._checks(statement[0])[statement[1]]
        # Any number could be behind a failing check's limit that was not traced.
        untraced = {
            (_assertion(c), part)
            for c in checks
            if not c.passed
            for part in c.code_tolerance.fields() - c.numbers.keys()
        }
        limits: dict[SourceSpan, set[tuple[str, str]]] = defaultdict(set)
        for check in checks:
            for part, number in check.numbers.items():
                limits[number] |= {(_assertion(check), part)} - untraced
        proved: set[Use] = set()
        for number, recorded in limits.items():
            uses = self._by_statement(number)[statement]
            proved.update(uses if len(uses) <= len(recorded) else ())
        return proved

    def _uses_of(self, number: SourceSpan) -> list[Use]:
        module = self._sources.module(number.file)
        node = module.source.number_at(number)
        return self._uses.of(Place(module, node)) if node else []

    def _grouped(self, number: SourceSpan) -> dict[_Statement, list[Use]]:
        grouped: dict[_Statement, list[Use]] = defaultdict(list)
        with suppress(StrayUseError, UnreadableFileError):
            for use in self.uses_of(number):
                grouped[_first_statement(use)].append(use)
        return grouped

    def _checks_in(self, module: Module) -> dict[int | None, list[Check]]:
        checks = defaultdict(list)
        for check in self._in_file[module.path]:
            checks[module.statement.get(check.line)].append(check)
        return checks


def _first_statement(use: Use) -> _Statement:
    """Returns the statement from which a use starts."""
    place = use.path[0]
    return place.module, place.module.statement.get(place.line)


def _assertion(check: Check) -> str:
    """Returns the check's name without its suffix, which identifies the call that made it.

    One call gives several checks for the items of a container, and for the tolerances of a loop.
    """
    return check.name.rpartition(")")[0] or check.name.partition(" #")[0].partition("[")[0]
