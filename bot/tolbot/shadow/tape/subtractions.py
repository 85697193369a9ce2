"""Records the operands of subtractions in test code, which leave nothing on the tape if numpy or Python does them."""

from collections.abc import Hashable

from tolbot.shadow.tape.imported_values import Value

Pair = tuple[Value, Value]


class Subtractions:
    """The operand pairs of each subtraction, keyed by its place in the source."""

    def __init__(self) -> None:
        self._unpaired: dict[Hashable, list[Value]] = {}
        self._current_batch: dict[Hashable, list[Pair]] = {}
        self._batches: dict[Hashable, list[list[Pair]]] = {}

    def note(self, place: Hashable, is_right: bool, value: Value) -> None:
        """Records one operand. A right operand is paired with the latest unpaired left operand at that place."""
        if not is_right:
            self._unpaired.setdefault(place, []).append(value)
        elif self._unpaired.get(place):
            self._current_batch.setdefault(place, []).append((self._unpaired[place].pop(), value))

    def batches(self, place: Hashable) -> list[list[Pair]]:
        """Returns the operands of every run of a subtraction, with one batch per interval between calls of a bound.

        Each call of this method ends the current batch.
        """
        if place in self._current_batch:
            self._batches.setdefault(place, []).append(self._current_batch.pop(place))
        return self._batches.get(place, [])
