"""The operands of test code's own subtractions, which leave no operator on the tape if numpy or Python does them."""

from collections.abc import Hashable

from tolbot.shadow.tape.imported_values import Value

Pair = tuple[Value, Value]


class Subtractions:
    def __init__(self) -> None:
        self._left: dict[Hashable, list[Value]] = {}
        self._fresh: dict[Hashable, list[Pair]] = {}
        self._batches: dict[Hashable, list[list[Pair]]] = {}

    def note(self, place: Hashable, is_right: bool, value: Value) -> None:
        if not is_right:
            self._left.setdefault(place, []).append(value)
        elif self._left.get(place):
            self._fresh.setdefault(place, []).append((self._left[place].pop(), value))

    def batches(self, place: Hashable) -> list[list[Pair]]:
        """Returns each time that it ran, in one batch for each stretch between two calls of a bound."""
        if place in self._fresh:
            self._batches.setdefault(place, []).append(self._fresh.pop(place))
        return self._batches.get(place, [])
