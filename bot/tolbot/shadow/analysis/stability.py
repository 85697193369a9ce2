"""Holds a side's formula against the floor: what its inputs' rounding, its result's and the conventions cost.

Each step is replayed exactly and rounded once, which leaves out what happens inside a kernel. Vetting judges that.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from types import CodeType
from typing import NamedTuple

import torch

from tolbot.numerics.criteria import ELEMENTWISE, criterion_of
from tolbot.numerics.thresholds import (
    FUSED,
    INPUT_DRAWS,
    LONG_SUM,
    MENDED,
    ROUND_TRIP,
    SMALL_RESULT,
    TRUTH_IS_ZERO,
    UNSTABLE,
    UNSTABLE_IN_16_BITS,
    UNSTABLE_ON_EXACT_INPUTS,
    UNSTABLE_WHERE_SMALL,
    WITNESS,
)
from tolbot.shadow.analysis.dataflow import Dataflow, OpRole
from tolbot.shadow.analysis.error_norms import norm_of, spread
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.tape.ops import Kind
from tolbot.tensors.dtypes import bits, looks_rounded, ulp

EXACT = torch.float64
Choice = Callable[[OpRole, torch.dtype], torch.dtype]


class Loss(NamedTuple):
    """A formula's error as a multiple of the floor, and the multiple from which that is too much."""

    times: float
    limit: float
    # What each element's error counts for. None where all count alike.
    weights: torch.Tensor | None = None
    # What the side builds on the way, such as a matrix to solve or another colour space, may be the problem itself.
    may_be_inherent: bool = False


class Stability:
    def __init__(self, evidence: Evidence, index: int, test_code: Collection[CodeType]) -> None:
        self.evidence, self.index, self._test_code = evidence, index, test_code
        self._side = evidence.sides[index]
        # float32 is the convention for tables and sums, unless both sides work in more.
        self._usual = EXACT if evidence.is_in_float64 else torch.float32

    @cached_property
    def roles(self) -> Dataflow:
        return Dataflow(self.evidence, self.index, self._test_code)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest that the side works in."""
        return min((role.dtype for role in self.roles.own if role.dtype), key=bits, default=EXACT)

    def excessive_loss(self) -> Loss | None:
        """Returns the first ratio that is over its limit."""
        losses = chain(self._losses(), self._of_exact_inputs())
        return next((loss for loss in losses if loss.times > loss.limit), None)

    def _losses(self) -> Iterator[Loss]:
        """Over all elements, then as the check weighs them. None where the formula is plainly near its floor."""
        real, tolerance = self.evidence.errors[self.index], self.evidence.tolerance
        views: list[tuple[torch.Tensor | None, float]] = [(None, UNSTABLE_IN_16_BITS)]
        if tolerance.rtol and criterion_of(tolerance) is ELEMENTWISE:
            by_limit = self.evidence.limit.reciprocal().nan_to_num_(0.0, 0.0, 0.0)
            views.append((by_limit, UNSTABLE_WHERE_SMALL if tolerance.atol else UNSTABLE))
        views = [(w, limit) for w, limit in views if _rms(real, w) > limit * _rms(self._last_rounding, w)]
        if not views or not self.roles.own:
            return
        if self._has_no_floor:
            yield from self._of_a_round_trip()
            return
        # One error of a few elements may be well above the typical one.
        narrow = UNSTABLE_IN_16_BITS * (1 + 1 / math.sqrt(real.numel()))
        plain = narrow if bits(self.dtype) < bits(torch.float32) else UNSTABLE
        for weights, limit in views:
            # Fused code may round less often than its source says.
            error = min(_rms(self._formula, weights), FUSED * _rms(real, weights))
            loss = Loss(error / _rms(self._floor, weights), plain if weights is None else limit, weights)
            yield loss
            if weights is None and self._builds_a_system and error > WITNESS * _rms(self._bare_floor, None):
                yield from self._against_the_other_side(error)

    @property
    def _builds_a_system(self) -> bool:
        """Whether it computes an operand for a solver, in float32 or more."""
        solves = any(op.traits.solves for op in self.evidence.ops[self.index])
        return solves and bits(self.dtype) >= bits(torch.float32) and any(role.operand for role in self.roles.own)

    def _against_the_other_side(self, error: float) -> Iterator[Loss]:
        """Rounding such an operand is unavoidable only as far as the other side's way has to do so as well."""
        evidence, other = self.evidence, 1 - self.index
        if self._other_computes:
            theirs = emulated(evidence, other, self._other_roles, self._alike)
        elif any(op.traits.multiplicands for op in evidence.ops[self.index]):
            theirs = evidence.minus(evidence.real[other], evidence.twins[self.index])
        else:
            return
        times = error / _rms(self._bare_floor.hypot(theirs.abs()), None)
        yield Loss(times, WITNESS, may_be_inherent=not self._other_computes)

    def _of_a_round_trip(self) -> list[Loss]:
        """With no product or solver on the way, an input should come back with most of its digits."""
        ops, other = self.evidence.ops[self.index], self.evidence.sides[1 - self.index]
        if any(op.traits.multiplicands or op.traits.solves for op in ops) or other.ops.isdisjoint(self.evidence.inputs):
            return []
        error = min(_rms(self._formula, None), FUSED * _rms(self.evidence.errors[self.index], None))
        times = error / _rms(self._floor, None)
        is_zero = self.evidence.scale(self.index) < error
        return [] if is_zero else [Loss(times, UNSTABLE, may_be_inherent=times <= ROUND_TRIP)]

    @property
    def last_rounding(self) -> float:
        return _rms(self._last_rounding, None)

    def _of_exact_inputs(self) -> Iterator[Loss]:
        """A position, and a value that a kernel has in float32, are exact: the inputs' rounding excuses nothing."""
        real, limit = _rms(self.evidence.errors[self.index], None), UNSTABLE_ON_EXACT_INPUTS
        if real <= limit * _rms(self._last_rounding, None) or bits(self.dtype) >= bits(self._usual):
            return
        if any(role.is_exact for role in self.roles.own) and not self._has_no_floor:
            floor = self._last_rounding.hypot(self._by_conventions)
            times = min(_rms(self._formula, None), FUSED * real) / _rms(floor, None)
            if times > limit and self.is_mended_by(lambda role: role.is_exact):
                yield Loss(times, limit)

    def is_mended_by(self, exempt: Callable[[OpRole], bool], weights: torch.Tensor | None = None) -> bool:
        """Whether most of the error goes when these steps work in the usual precision."""
        if not any(role.dtype and bits(role.dtype) < bits(self._usual) and exempt(role) for role in self.roles.own):
            return False
        rest = self._error(
            lambda role, own: max(own, self._usual, key=bits) if exempt(role) else self._as_written(role, own)
        )
        return _rms(rest, weights) < _rms(self._formula, weights) * MENDED

    def witness(self, loss: Loss) -> float:
        """How many times less the other side errs at this side's precision. Zero where it computes nothing."""
        evidence, other = self.evidence, 1 - self.index
        if not self._other_computes:
            return 0.0
        errors = [self._bare_floor, emulated(evidence, other, self._other_roles, self._alike)]
        if loss.weights is not None and self.dtype == torch.float32:
            # PyTorch's own kernel may cancel in the same way, as its GELU does.
            with suppress(RuntimeError):
                errors.append(evidence.deviation(other, RoundingConfig("float32", in_float32=True)))
        return _rms(self._formula, loss.weights) / max(_rms(error, loss.weights) for error in errors)

    @property
    def _other_computes(self) -> bool:
        evidence, other = self.evidence, 1 - self.index
        return not evidence.opaque(other) and any(op.is_arithmetic and op.reads for op in evidence.ops[other])

    @cached_property
    def _other_roles(self) -> Dataflow:
        return Dataflow(self.evidence, 1 - self.index, self._test_code)

    def _alike(self, role: OpRole, own: torch.dtype) -> torch.dtype:
        """For the other side, at this side's precision."""
        if role.running and not role.running.carried:
            return EXACT
        return self._usual if role.table else min(own, self.dtype, key=bits)

    def _as_written(self, role: OpRole, own: torch.dtype) -> torch.dtype:
        is_long = role.running is not None and role.running.turns >= LONG_SUM
        return EXACT if is_long and bits(own) >= bits(self._usual) else own

    def _by_convention(self, role: OpRole, own: torch.dtype) -> torch.dtype:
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
        twin, dtype = self.evidence.twins[self.index], min(self._side.working_dtype, self._usual, key=bits)
        spacing = ulp(twin.to(torch.complex128), dtype if self._side.ref.inexact else EXACT) / math.sqrt(12)
        return self.evidence.minus(spacing, torch.zeros_like(spacing))

    @cached_property
    def _by_inputs(self) -> torch.Tensor:
        """What half an ulp of each input does. Whole numbers and other exact values don't move."""
        program = self.evidence.program
        given = {
            op for op in program.ops if op in self._side.ops and not program.computes(op) and op.kind is not Kind.EMPTY
        }
        lane, count = (
            RoundingConfig("inputs", loose_constants=given),
            INPUT_DRAWS[self.evidence.real[0].numel() > SMALL_RESULT],
        )
        return spread(self.evidence.deviation(self.index, lane, draw) for draw in range(count))

    @cached_property
    def _floor(self) -> torch.Tensor:
        return self._bare_floor.hypot(self._by_conventions)

    @cached_property
    def _bare_floor(self) -> torch.Tensor:
        return self._by_inputs.hypot(self._last_rounding)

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
        return given or evidence.scale(self.index) < _rms(evidence.errors[self.index], None) * TRUTH_IS_ZERO


def emulated(evidence: Evidence, index: int, roles: Dataflow, choice: Choice) -> torch.Tensor:
    """A side's error when each of its steps rounds to the dtype chosen for it."""
    lane = RoundingConfig("formula", plan=lambda step, own: choice(roles.of[step], own) if step in roles.of else EXACT)
    return evidence.minus(evidence.run_side(index, lane), evidence.twins[index]).nan_to_num(0.0, 0.0, 0.0)


def _rms(error: torch.Tensor, weights: torch.Tensor | None) -> float:
    return norm_of(error if weights is None else error * weights).rms
