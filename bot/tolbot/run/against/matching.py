"""Matches the float64 steps of two versions of the code by their values, and finds those that explain a difference."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property

from tolbot.numerics.formats import FLOAT32
from tolbot.numerics.thresholds import (
    ESTIMATE_SAFETY_FACTOR,
    ROUNDED_INPUT_UNITS,
    SAME_FLOAT64_RTOL,
)
from tolbot.protocol.steps import Computation, Signature, Step


class Steps:
    """One version's steps, indexed by their values."""

    def __init__(self, computation: Computation) -> None:
        self.steps, self.behind = computation.steps, computation.behind
        self._by_count: dict[int, list[tuple[float, int, Signature]]] = defaultdict(list)
        seen = set()
        for index, step in enumerate(self.steps):
            for signature in filter(None, (step.signature, step.total)):
                # A loop may give one value thousands of times.
                if (key := (signature, step.bits, step.error if signature is step.signature else 0)) not in seen:
                    seen.add(key)
                    self._by_count[signature.elements].append((signature.first, index, signature))
        for same in self._by_count.values():
            same.sort()
        self.numbers = {number for step in self.steps for number in step.numbers}

    def equal_to(self, signature: Signature | None, slack: float) -> list[Step]:
        """Returns the steps whose values are within `slack` of these."""
        if signature is None:
            return []
        same = self._by_count[signature.elements]
        near = same[
            bisect_left(same, (signature.first - slack,)) : bisect_right(same, (signature.first + slack, math.inf))
        ]
        return [self.steps[index] for _, index, other in near if signature.distance(other) <= slack]

    def float64_noise(self, index: int) -> float:
        """Returns how far float64's own rounding may move a step's signature, judging by its real error too."""
        step = self.steps[index]
        scaled_down = step.error * 2.0 ** (FLOAT32.bits - 53) if math.isfinite(step.error) else 0.0
        least = SAME_FLOAT64_RTOL * step.signature.norm if step.signature else 0.0
        return max(least, ESTIMATE_SAFETY_FACTOR * max(scaled_down, step.float64_error))

    def effect_of_rounding(self, index: int, significand: int) -> float:
        """Returns how far a step may move if an input is rounded anew, judging by its real error."""
        step = self.steps[index]
        norm = step.signature.norm if step.signature else 0.0
        amplified = step.error * 2.0 ** min(step.bits, self.narrowest) if math.isfinite(step.error) else 0.0
        return ROUNDED_INPUT_UNITS * 2.0**-significand * max(norm, amplified)

    @cached_property
    def narrowest(self) -> int:
        """Returns the fewest significand bits of any step."""
        return min(step.bits for step in self.steps)


class Trail:
    """The steps that lead to some results and are not as in the other version, back to the last that are."""

    def __init__(self, own: Steps, results: Iterable[int], agrees: Callable[[int], bool]) -> None:
        self.own, steps, agrees = own, own.steps, cache(agrees)
        self._results = set(results)
        reached, pending = set(self._results), list(self._results)
        while pending:
            for read in steps[pending.pop()].reads:
                # Zeros may agree by chance, so they clear nothing.
                if read not in reached and (not steps[read].signature or steps[read].is_trivial or not agrees(read)):
                    reached.add(read)
                    pending.append(read)
        # The tape indices of the operators that lead to the results, but only through steps that agree.
        self.cleared = {steps[index].time for index in own.behind(self._results)} - {
            steps[index].time for index in reached
        }
        # In the order in which they ran.
        self.differing: list[Step] = []
        # Those of them that read nothing which differs.
        self.first: list[Step] = []
        tainted: set[int] = set()
        for index in sorted(reached):
            inherits = any(read in tainted for read in steps[index].reads)
            if index in self._results or (steps[index].signature and not agrees(index)):
                self.differing.append(steps[index])
                self.first += [] if inherits else [steps[index]]
                inherits = True
            tainted.update([index] * inherits)


def counterparts(own: Steps, other: Steps, rtol: float) -> Callable[[int], list[Step]]:
    """Returns a function that gives the other version's steps with the same values as one of these."""

    def find(index: int) -> list[Step]:
        step = own.steps[index]
        slack = max(own.float64_noise(index), rtol * step.signature.norm if step.signature else 0.0)
        by_total = max(rtol, SAME_FLOAT64_RTOL) * step.total.norm if step.total else 0.0
        # A total ignores order, so it counts only where the tiles are of another size and can't be compared.
        retiled = (each for each in other.equal_to(step.total, by_total) if _tiling(each) != _tiling(step))
        return other.equal_to(step.signature, slack) or list(retiled)

    return cache(find)


def _tiling(step: Step) -> tuple[int, int]:
    return step.tiles, step.signature.elements if step.signature else 0


def relative_error(step: Step) -> float:
    """Returns a step's real error as a share of its values, and no less than its dtype's usual rounding error."""
    norm = step.signature.norm if step.signature else 0.0
    return max(step.error / norm if norm else 0.0, 2.0 ** -min(step.bits, 53) / 3)
