"""Holds a side's formula against the floor: what its inputs' rounding, its result's and the conventions cost.

Each step is replayed exactly and rounded once, which leaves out what happens inside a kernel. Vetting judges that.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from types import CodeType
from typing import NamedTuple

import torch

from tolbot.numerics.criteria import ELEMENTWISE, criterion_of
from tolbot.shadow.replay import limits
from tolbot.shadow.replay.evidence import Evidence
from tolbot.shadow.replay.lanes import Lane
from tolbot.shadow.replay.roles import Role, Roles
from tolbot.shadow.replay.sizes import size_of, spread
from tolbot.shadow.tape.ops import Kind
from tolbot.tensors.dtypes import bits, looks_rounded, ulp

EXACT = torch.float64
Choice = Callable[[Role, torch.dtype], torch.dtype]


class Loss(NamedTuple):
    """A formula's error as a multiple of the floor, and the multiple from which that is too much."""

    times: float
    limit: float
    # What each element's error counts for. None where all count alike.
    weights: torch.Tensor | None = None


class Stability:
    def __init__(self, evidence: Evidence, index: int, test_code: Collection[CodeType]) -> None:
        self.evidence, self.index, self._test_code = evidence, index, test_code
        self._side = evidence.sides[index]
        # float32 is the convention for tables and sums, unless the side works in more.
        self._usual = max(torch.float32, self._side.working_dtype.to_real(), key=bits)

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.evidence, self.index, self._test_code)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest that the side works in."""
        return min((role.dtype for role in self.roles.own if role.dtype), key=bits, default=EXACT)

    @cached_property
    def losses(self) -> list[Loss]:
        """Over all elements, then as the check weighs them. Empty where the formula is plainly near its floor."""
        real, tolerance = self.evidence.errors[self.index], self.evidence.tolerance
        views: list[tuple[torch.Tensor | None, float]] = [(None, limits.AGAINST_CONVENTION)]
        if tolerance.rtol and criterion_of(tolerance) is ELEMENTWISE:
            weights = self.evidence.limit.reciprocal().nan_to_num_(0.0, 0.0, 0.0)
            views.append((weights, limits.UNSTABLE_WHERE_SMALL if tolerance.atol else limits.UNSTABLE[1]))
        views = [(w, limit) for w, limit in views if _rms(real, w) > limit * _rms(self._last_rounding, w)]
        if not views or not self.roles.own:
            return []
        if self._has_no_floor:
            return self._of_a_round_trip()
        plain = limits.UNSTABLE[bits(self.dtype) >= bits(torch.float32)]
        # Fused code may round less often than its source says.
        errors = [min(_rms(self._formula, w), 2 * _rms(real, w)) for w, _ in views]
        return [
            Loss(error / _rms(self._floor, w), plain if w is None else limit, w)
            for error, (w, limit) in zip(errors, views, strict=True)
        ]

    def _of_a_round_trip(self) -> list[Loss]:
        """With no product or solver on the way, an input should come back with most of its digits."""
        ops, other = self.evidence.ops[self.index], self.evidence.sides[1 - self.index]
        if any(op.traits.multiplicands or op.traits.solves for op in ops) or other.ops.isdisjoint(self.evidence.inputs):
            return []
        error = min(_rms(self._formula, None), 2 * _rms(self.evidence.errors[self.index], None))
        times = error / _rms(self._floor, None)
        is_zero = self.evidence.scale(self.index) < error
        return [Loss(times, limits.ROUND_TRIP)] if times > limits.ROUND_TRIP and not is_zero else []

    @property
    def last_rounding(self) -> float:
        return _rms(self._last_rounding, None)

    def coarse_positions(self) -> Loss | None:
        """Positions that arrive in 16 bits are taken as exact, so the inputs' own rounding excuses nothing here."""
        real = _rms(self.evidence.errors[self.index], None)
        if real <= limits.UNSTABLE[0] * _rms(self._last_rounding, None) or bits(self.dtype) >= bits(self._usual):
            return None
        if not any(role.position for role in self.roles.own) or self._has_no_floor:
            return None
        floor = self._last_rounding.hypot(self._by_conventions)
        return Loss(min(_rms(self._formula, None), 2 * real) / _rms(floor, None), limits.UNSTABLE[0])

    def is_mended_by(self, exempt: Callable[[Role], bool], weights: torch.Tensor | None = None) -> bool:
        """Whether most of the error goes when these steps work in the usual precision."""
        if not any(role.dtype and bits(role.dtype) < bits(self._usual) and exempt(role) for role in self.roles.own):
            return False
        rest = self._error(
            lambda role, own: max(own, self._usual, key=bits) if exempt(role) else self._as_written(role, own)
        )
        return _rms(rest, weights) < _rms(self._formula, weights) / 2

    def witness(self, loss: Loss) -> float:
        """How many times less the other side errs at this side's precision. Zero where it computes nothing."""
        evidence, other = self.evidence, 1 - self.index
        if evidence.opaque(other) or not any(op.is_arithmetic and op.reads for op in evidence.ops[other]):
            return 0.0
        roles = Roles(evidence, other, self._test_code)

        def alike(role: Role, own: torch.dtype) -> torch.dtype:
            if role.running and not role.running.carried:
                return EXACT
            return self._usual if role.table else min(own, self.dtype, key=bits)

        errors = [self._floor, emulated(evidence, other, roles, alike)]
        if loss.weights is not None and self.dtype == torch.float32:
            # PyTorch's own kernel may cancel in the same way, as its GELU does.
            with suppress(RuntimeError):
                errors.append(evidence.deviation(other, Lane("float32", in_float32=True)))
        return _rms(self._formula, loss.weights) / max(_rms(error, loss.weights) for error in errors)

    def _as_written(self, role: Role, own: torch.dtype) -> torch.dtype:
        return EXACT if role.running and bits(own) >= bits(self._usual) else own

    def _by_convention(self, role: Role, own: torch.dtype) -> torch.dtype:
        if role.table and not role.asked_for:
            return max(own, self._usual, key=bits)
        state = role.running is not None and role.running.carried and bits(own) < bits(self._usual)
        return own if role.operand or role.asked_for or state else EXACT

    def _error(self, choice: Choice) -> torch.Tensor:
        return emulated(self.evidence, self.index, self.roles, choice)

    @cached_property
    def _formula(self) -> torch.Tensor:
        return self._error(self._as_written)

    @cached_property
    def _last_rounding(self) -> torch.Tensor:
        twin, dtype = self.evidence.twins[self.index], self._side.working_dtype
        spacing = ulp(twin.to(torch.complex128), dtype if self._side.ref.inexact else EXACT) / math.sqrt(12)
        return self.evidence.minus(spacing, torch.zeros_like(spacing))

    @cached_property
    def _by_inputs(self) -> torch.Tensor:
        """What half an ulp of each input does. Whole numbers and other exact values don't move."""
        program = self.evidence.program
        given = {
            op for op in program.ops if op in self._side.ops and not program.computes(op) and op.kind is not Kind.EMPTY
        }
        lane, count = Lane("inputs", loose_constants=given), 2 if self.evidence.real[0].numel() > 256 else 8
        return spread(self.evidence.deviation(self.index, lane, draw) for draw in range(count))

    @cached_property
    def _floor(self) -> torch.Tensor:
        return self._by_inputs.hypot(self._last_rounding).hypot(self._by_conventions)

    @cached_property
    def _by_conventions(self) -> torch.Tensor:
        return self._error(self._by_convention).abs()

    @property
    def _has_no_floor(self) -> bool:
        """The true result is a constant, or one of the inputs."""
        evidence, other = self.evidence, 1 - self.index
        if evidence.sides[other].ops & set(evidence.inputs):
            given = all(op.traits.moves for op in evidence.ops[other])
        else:
            given = not evidence.opaque(other) and not looks_rounded(evidence.sides[other].ref.real)
        return given or evidence.scale(self.index) < _rms(evidence.errors[self.index], None) / 1000


def emulated(evidence: Evidence, index: int, roles: Roles, choice: Choice) -> torch.Tensor:
    """A side's error when each of its steps rounds to the dtype chosen for it."""
    lane = Lane("formula", plan=lambda step, own: choice(roles.of[step], own) if step in roles.of else EXACT)
    return evidence.minus(evidence.run_side(index, lane), evidence.twins[index]).nan_to_num(0.0, 0.0, 0.0)


def _rms(error: torch.Tensor, weights: torch.Tensor | None) -> float:
    return size_of(error if weights is None else error * weights).rms
