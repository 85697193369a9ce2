"""Finds steps that have a well-known stable form, and measures whether they are the ones that lose the accuracy."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from tolbot.shadow.analysis.dataflow import OpRole
from tolbot.shadow.analysis.stability import Stability
from tolbot.shadow.analysis.step_forms import Form, Magnitudes, steps_of
from tolbot.shadow.tape.ops import Line, Op

SUBTRACT_THE_MAXIMUM = "subtract the maximum before the exponential"
# A form is named if it leaves less than this share of the error. Sparing a few ordinary roundings leaves more.
_ERROR_LEFT = 0.3
# A difference cancels if its terms are this many times larger.
_CANCELLATION = 4


class StableForm(NamedTuple):
    """What to do, in words that a line can follow, and that line."""

    advice: str
    line: Line


class _Match(NamedTuple):
    """The step to rewrite, and the steps whose rounding the stable form avoids."""

    step: OpRole
    avoided: set[OpRole]


def stable_form(stability: Stability, weights: torch.Tensor | None) -> StableForm | None:
    """Returns the stable form that removes most of a side's error, if any does. `weights` are those of its elements."""
    patterns, found = _Patterns(stability), list[tuple[float, StableForm]]()
    for advice, match in (
        ("centre the variance, as `mean((x - mean(x))**2)`,", patterns.variance),
        ("use `log1p(x)` for `log(1 + x)`", patterns.log1p),
        ("use `expm1(x)` for `exp(x) - 1`", patterns.expm1),
        (SUBTRACT_THE_MAXIMUM, patterns.unshifted_sum),
    ):
        lines: dict[Line, set[OpRole]] = {}
        for step, avoided in filter(None, map(match, patterns.steps)):
            lines.setdefault(step.line, set()).update(avoided)
        left = {line: stability.error_share_without(avoided, weights) for line, avoided in lines.items() if line[0]}
        if left:
            line = min(left, key=left.__getitem__)
            found.append((left[line], StableForm(advice, line)))
    return min(found)[1] if found and min(found)[0] < _ERROR_LEFT else None


class _Patterns:
    """Each public method matches a pattern that ends at a given step."""

    def __init__(self, stability: Stability) -> None:
        self.steps = steps_of(stability.evidence, stability.index, stability.dataflow)
        check = stability.evidence.checker.check
        # Casts, and operators that are exact, such as a negation or a clamp.
        self._passing = {
            role
            for step, role in stability.dataflow.roles.items()
            if role.dtype and (step.traits.casts or not check(step).has_error if isinstance(step, Op) else step.casts)
        }

    def variance(self, role: OpRole) -> _Match | None:
        """Matches a sum of products that cancels against a product of sums of the same data."""
        if not role.adds or self.steps[role].variables < 2:
            return None
        result, *operands = self.steps[role].magnitudes()
        if not _cancels(result, operands):
            return None
        terms = {role} | _behind([role], lambda step: step.adds or self._is_linear(step))
        unsummed = {role} | _behind([role], lambda step: self._is_linear(step) and not self._reduces(step))
        factors = {step: _behind([step], self._is_linear) for step in terms if self._is(step, Form.PRODUCT)}
        for square in (step for step in factors if step in unsummed and not self._reduces(step)):
            for squares in factors.keys() - {square, role}:
                sums = {step for step in factors[square] - factors[squares] if self._sums(step)}
                data = {step for step in _behind(sums, self._is_linear) & factors[squares] if not _is_constant(step)}
                # A norm sums the squares itself.
                if data and (squares not in unsummed or any(map(self._reduces, (squares, *squares.parents)))):
                    return _Match(role, (terms | (factors[square] ^ factors[squares])) - {role})
        return None

    def log1p(self, role: OpRole) -> _Match | None:
        """Matches the logarithm of a sum that has 1 as a term."""
        sums = set(filter(self._only_adds, _behind([role], self._only_adds))) if self._is_unary(role) else set()
        ones = {step for step in sums if self._is(step, Form.PLUS_ONE)}
        if not ones or not self._is(role, Form.LOGARITHM):
            return None
        return _Match(role, ones | (sums - _behind(ones, self._only_adds)))

    def expm1(self, role: OpRole) -> _Match | None:
        """Matches a sum that has an exponential and 1 among its terms, where the two cancel."""
        terms = _behind([role], self._only_adds) if self._adds(role) else set()
        powers = {step for step in terms if self._is_unary(step) and self._is(step, Form.EXPONENTIAL)}
        if not powers or not any(self._is(step, Form.PLUS_ONE) for step in (role, *terms)):
            return None
        sums = [self.steps[step].magnitudes() for step in (role, *terms) if step in self.steps and self._adds(step)]
        cancelled = (max(x.median for x in given) for made, *given in sums if _cancels(made, given))
        sizes = (self.steps[step].magnitudes()[0].median for step in powers)
        is_near_one = any(map(_is_near_one, cancelled)) and any(map(_is_near_one, sizes))
        return _Match(role, powers | set(filter(self._only_adds, terms))) if is_near_one else None

    def unshifted_sum(self, role: OpRole) -> _Match | None:
        """Matches a division by a sum of exponentials, or its logarithm, where the sum nears an end of its range."""
        sums = [step for step in _behind([role], self._is_scaling) if self._sums(step) and self._is_extreme(step)]
        if not sums or not self._is(role, Form.QUOTIENT, Form.LOGARITHM):
            return None
        terms = _behind([role], self._is_linear)
        powers = [step for step in _behind(sums, self._is_linear) if self._is(step, Form.EXPONENTIAL)]
        return _Match(min(powers, key=lambda step: step.index), terms) if powers else None

    def _is(self, role: OpRole, *forms: Form) -> bool:
        return role in self.steps and self.steps[role].form in forms

    def _is_linear(self, role: OpRole) -> bool:
        return _moves(role) or self._is(role, Form.LINEAR, Form.PLUS_ONE)

    def _is_unary(self, role: OpRole) -> bool:
        return role in self.steps and self.steps[role].variables == 1 and not (role.adds or self._reduces(role))

    def _is_scaling(self, role: OpRole) -> bool:
        return not self._sums(role) and self._is_linear(role)

    def _adds(self, role: OpRole) -> bool:
        return not self._reduces(role) and (role.adds or self._is(role, Form.PLUS_ONE))

    def _only_adds(self, role: OpRole) -> bool:
        """Returns whether a step adds elementwise, or passes a value on."""
        return _moves(role) or role in self._passing or self._adds(role)

    def _reduces(self, role: OpRole) -> bool:
        return role in self.steps and self.steps[role].reduces

    def _sums(self, role: OpRole) -> bool:
        return self._reduces(role) or (role.adds and role in self.steps and self.steps[role].variables > 1)

    def _is_extreme(self, role: OpRole) -> bool:
        """Returns whether a sum overflows, or is so small that its terms may be subnormal."""
        assert role.dtype
        result = self.steps[role].magnitudes()[0]
        return math.isinf(result.greatest) or 0 < result.least < math.sqrt(torch.finfo(role.dtype).tiny)


def _cancels(result: Magnitudes, operands: Iterable[Magnitudes]) -> bool:
    return max(operand.median for operand in operands) >= _CANCELLATION * result.median


def _is_near_one(size: float) -> bool:
    return abs(size - 1) < 0.5


def _moves(role: OpRole) -> bool:
    return role.dtype is None


def _is_constant(role: OpRole) -> bool:
    return role.table and not role.parents


def _behind(roles: Iterable[OpRole], passes: Callable[[OpRole], bool]) -> set[OpRole]:
    """Returns the steps that go into these, going further back only through those that `passes` accepts."""
    found: set[OpRole] = set()
    pending = [parent for role in roles for parent in role.parents]
    while pending:
        if (role := pending.pop()) not in found:
            found.add(role)
            pending += role.parents if passes(role) else ()
    return found
