"""Tries edits on one side until it gives the other side's result, and grades what it finds."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from tolbot.shadow.locating.edits import Edit, EditKind
from tolbot.shadow.locating.side_runs import UNSUITED, Change, SideRuns

# A repair leaves at most this share of the gap, or else no more than the noise.
_CLOSED = 1e-4
# A fit goes on while the cosine between its slope and the gap is above this.
_PARALLEL, _FIT_ROUNDS = 0.8, 10
# A repair is proved if the sides agree to this many more digits than its number has.
_SPARE_DIGITS = 4
# Neighbouring elements are not independent, so no more than this many count towards those digits.
_MOST_WITNESSES = 3
# A smaller factor only switches a step off.
_MIN_FACTOR = 1e-4
# A longer number is a fit, and any edit can be made to fit fewer elements than this, such as a loss.
_MOST_DIGITS_MEANT, _MIN_ELEMENTS_TO_FIT = 4, 4


class Found(NamedTuple):
    """An edit with which the sides agree. If it isn't `proved`, its number may have been made to fit."""

    edit: Edit
    number: float | None
    proved: bool


class RepairSearch:
    """The search for an edit to one side."""

    def __init__(self, side: SideRuns, wanted: torch.Tensor, noise: float) -> None:
        """`noise` is the RMS difference from `wanted` that rounding may leave."""
        self._side, self._wanted = side, wanted
        self._valid = side.result.isfinite() & wanted.isfinite()
        self._gap = self._minus_wanted(side.result)
        scale = float(wanted[self._valid].abs().double().norm())
        self._size = min(float(self._gap.norm()), scale or math.inf)
        self._last_bits = 8 * torch.finfo(torch.float64).eps * scale
        self._noise = max(noise * math.sqrt(len(self._gap)), self._last_bits)
        self._allowed = max(_CLOSED * self._size, self._noise)
        self._witnesses = min(len(self._gap.abs().unique()), _MOST_WITNESSES)
        self._runs = 0
        self.relative_gap = self._size / scale if scale else 1.0

    def repairs(self, edits: Iterable[Edit], most_runs: int, most_work: float) -> Iterator[Found]:
        """Yields those of the edits that close the gap, within the limits. A gap near the noise can't tell any."""
        for edit in edits if self._size > 2 * self._allowed else ():
            if self._runs >= most_runs or self._side.work >= most_work:
                return
            if found := self._try(edit):
                yield found

    def _try(self, edit: Edit) -> Found | None:
        for guess in edit.guesses if edit.number is not None else (None,):
            left = float(self._gap_with(edit, guess).norm())
            if left <= self._allowed and (guess != 0 or left <= self._noise):
                return Found(edit, guess, self._is_proof(left, 0))
        if edit.number is None or isinstance(edit.number, bool) or not math.isfinite(edit.number):
            return None
        return self._fit(edit, edit.number)

    def _fit(self, edit: Edit, start: float) -> Found | None:
        """Fits the edit's number by the secant method, in least squares."""
        old, old_gap, new = start, self._gap, start - (1e-4 * start or -1e-7)
        gap = self._gap_with(edit, new)
        if (gap - old_gap).norm() < 100 * self._last_bits:  # A tiny epsilon needs a larger probe.
            gap = self._gap_with(edit, new := 2 * start or 1e-3)
        for _ in range(_FIT_ROUNDS):
            slope = (gap - old_gap) / (new - old)
            along = float(slope @ gap)
            if gap.norm() <= self._last_bits or not abs(along) > _PARALLEL * slope.norm() * gap.norm():
                break
            old, old_gap, new = new, gap, new - along / float(slope @ slope)
            if abs(new - old) <= 1e-10 * abs(new):
                break
            gap = self._gap_with(edit, new)
            if not gap.norm() < old_gap.norm():  # It overshot, as it does for a divisor.
                gap = self._gap_with(edit, new := (old + new) / 2)
        return self._graded(edit, start, new, float(gap.norm())) if gap.norm() <= self._allowed else None

    def _graded(self, edit: Edit, start: float, number: float, least: float) -> Found | None:
        """Returns the fit with the shortest number that does as well."""
        if edit.kind is EditKind.FACTOR and abs(number) < _MIN_FACTOR:
            return None
        as_good = max(2 * least, self._noise, 1e-6 * self._size)
        shorter = [_rounded(number, digits) for digits in range(1, _MOST_DIGITS_MEANT + 1)]
        for short in dict.fromkeys([0.0] * (abs(number) < 1e-9 * abs(start)) + shorter):
            if (left := float(self._gap_with(edit, short).norm())) <= as_good:
                return Found(edit, short, edit.kind is EditKind.CONSTANT and self._is_proof(left, _digits(short)))
        if len(self._gap) < _MIN_ELEMENTS_TO_FIT or number * start < 0:
            return None
        # A number that ends early was typed, as 0.044715 is. The old one may also be the right one, typed too short.
        number = _rounded(number, 10)
        is_meant = _digits(number) <= 6 or (_digits(start) >= 3 and _rounded(number, _digits(start)) == start)
        return Found(edit, number, is_meant and edit.kind is EditKind.CONSTANT and self._is_proof(least, 0))

    def _is_proof(self, left: float, digits: int) -> bool:
        return self._witnesses * math.log10(self._size / max(left, self._noise, 1e-300)) >= digits + _SPARE_DIGITS

    def _gap_with(self, edit: Edit, number: float | None) -> torch.Tensor:
        change: Change = edit.change if number is None else edit.with_number(number)
        self._runs += 1
        try:
            return self._minus_wanted(self._side.edited(edit.steps, change))
        except UNSUITED:
            return self._gap * math.nan

    def _minus_wanted(self, result: torch.Tensor) -> torch.Tensor:
        gap = (result - self._wanted)[self._valid]
        return torch.view_as_real(gap).flatten() if gap.is_complex() else gap.double()


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _digits(number: float) -> int:
    return next(digits for digits in range(1, 18) if _rounded(number, digits) == number)
