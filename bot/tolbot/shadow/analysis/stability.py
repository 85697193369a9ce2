"""Compares a formula's rounding error with the unavoidable error.

That is the error from rounding the inputs, the result, and what convention rounds anyway, such as a matmul's operands.
Each step is computed exactly and rounded once, which leaves out what happens inside a kernel: the op check judges that.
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
    BETTER_FORMULA_RATIO,
    FIXED_ERROR_SHARE,
    INPUT_DRAWS,
    LONG_SUM_TERMS,
    MAX_EMULATED_ERROR_RATIO,
    SMALL_RESULT_ELEMENTS,
    UNSTABLE_RATIO,
    UNSTABLE_RATIO_16_BITS,
    UNSTABLE_RATIO_EXACT_INPUTS,
    UNSTABLE_RATIO_ROUND_TRIP,
    UNSTABLE_RATIO_SMALL_ELEMENTS,
    ZERO_RESULT_SHARE,
)
from tolbot.shadow.analysis.dataflow import Dataflow, OpRole
from tolbot.shadow.analysis.error_norms import elementwise_rms, norm_of
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO
from tolbot.shadow.analysis.trace_evaluators import DtypePlan
from tolbot.shadow.tape.ops import Kind
from tolbot.tensors.dtypes import bits, looks_rounded, ulp

EXACT = torch.float64
_DtypeChoice = Callable[[OpRole, torch.dtype], torch.dtype]


class ErrorRatio(NamedTuple):
    """A formula's error as a multiple of the unavoidable error, and the limit above which that is too much."""

    value: float
    limit: float
    # The weight of each element's error. None if all count alike.
    weights: torch.Tensor | None = None
    # The error may belong to the problem itself, if that includes an intermediate value such as a matrix to solve or
    # another colour space.
    may_be_inherent: bool = False


class Stability:
    """Measures how much more error one side's formula has than is unavoidable."""

    def __init__(self, evidence: Evidence, index: int, test_code: Collection[CodeType]) -> None:
        self.evidence, self.index, self._test_code = evidence, index, test_code
        self._side = evidence.sides[index]
        # float32 is the convention for tables and sums, unless both sides work in more.
        self._conventional_dtype = EXACT if evidence.is_in_float64 else torch.float32

    @cached_property
    def dataflow(self) -> Dataflow:
        return Dataflow(self.evidence, self.index, self._test_code)

    @cached_property
    def dtype(self) -> torch.dtype:
        """Returns the narrowest dtype that the side works in."""
        return min((role.dtype for role in self.dataflow.rounding_steps if role.dtype), key=bits, default=EXACT)

    def excessive_ratio(self) -> ErrorRatio | None:
        """Returns the first ratio that is over its limit."""
        ratios = chain(self._ratios(), self._exact_input_ratios())
        return next((ratio for ratio in ratios if ratio.value > ratio.limit), None)

    def _ratios(self) -> Iterator[ErrorRatio]:
        """Yields the ratio over all elements, then weighted as the check weighs them.

        It yields nothing if the real error is plainly near the unavoidable one.
        """
        real, tolerance = self.evidence.errors[self.index], self.evidence.tolerance
        weightings: list[tuple[torch.Tensor | None, float]] = [(None, UNSTABLE_RATIO_16_BITS)]
        if tolerance.rtol and criterion_of(tolerance) is ELEMENTWISE:
            by_limit = self.evidence.limit.reciprocal().nan_to_num_(0.0, 0.0, 0.0)
            weightings.append((by_limit, UNSTABLE_RATIO_SMALL_ELEMENTS if tolerance.atol else UNSTABLE_RATIO))
        weightings = [(w, limit) for w, limit in weightings if _rms(real, w) > limit * _rms(self._final_rounding, w)]
        if not weightings or not self.dataflow.rounding_steps:
            return
        if self._has_trivial_result:
            yield from self._round_trip_ratios()
            return
        # Over few elements, one error may be well above the typical one.
        narrow = UNSTABLE_RATIO_16_BITS * (1 + 1 / math.sqrt(real.numel()))
        plain = narrow if bits(self.dtype) < bits(torch.float32) else UNSTABLE_RATIO
        for weights, limit in weightings:
            # Fused code may round less often than its source says.
            error = min(_rms(self._formula_error, weights), MAX_EMULATED_ERROR_RATIO * _rms(real, weights))
            ratio = ErrorRatio(error / _rms(self._unavoidable, weights), plain if weights is None else limit, weights)
            yield ratio
            if weights is None and self._builds_a_system:
                yield from self._ratios_to_other_side()

    @property
    def _builds_a_system(self) -> bool:
        """Returns whether the side computes an operand for a solver, in float32 or wider."""
        solves = any(op.traits.solves for op in self.evidence.ops[self.index])
        return (
            solves
            and bits(self.dtype) >= bits(torch.float32)
            and any(role.operand for role in self.dataflow.rounding_steps)
        )

    def _ratios_to_other_side(self) -> Iterator[ErrorRatio]:
        """Yields a ratio in which rounding a solver's operand is excused only as far as the other side needs it.

        It compares expected errors. A solver's error lies along its worst direction, so one run's is often tiny.
        """
        evidence, other = self.evidence, 1 - self.index
        error = _rms(self._expected_error(self.index, self.dataflow, self._as_written), None)
        if error <= BETTER_FORMULA_RATIO * _rms(self._unavoidable_without_conventions, None):
            return
        if self._other_computes:
            theirs = self._expected_error(other, self._other_dataflow, self._at_same_precision)
        elif any(op.traits.multiplicands for op in evidence.ops[self.index]):
            theirs = evidence.minus(evidence.real[other], evidence.float64_results[self.index])
        else:
            return
        times = error / _rms(self._unavoidable_without_conventions.hypot(theirs.abs()), None)
        yield ErrorRatio(times, BETTER_FORMULA_RATIO, may_be_inherent=not self._other_computes)

    def _round_trip_ratios(self) -> list[ErrorRatio]:
        """Returns the ratio for a round trip. With no matmul or solver on the way, an input should keep most digits."""
        ops, other = self.evidence.ops[self.index], self.evidence.sides[1 - self.index]
        if any(op.traits.multiplicands or op.traits.solves for op in ops) or other.ops.isdisjoint(self.evidence.inputs):
            return []
        error = min(
            _rms(self._formula_error, None), MAX_EMULATED_ERROR_RATIO * _rms(self.evidence.errors[self.index], None)
        )
        times = error / _rms(self._unavoidable, None)
        is_zero = self.evidence.result_rms(self.index) < error
        return (
            [] if is_zero else [ErrorRatio(times, UNSTABLE_RATIO, may_be_inherent=times <= UNSTABLE_RATIO_ROUND_TRIP)]
        )

    @property
    def final_rounding_error(self) -> float:
        """Returns the RMS error of rounding the float64 result once."""
        return _rms(self._final_rounding, None)

    def _exact_input_ratios(self) -> Iterator[ErrorRatio]:
        """Yields the ratio without the inputs' rounding, if exact values cause the error.

        Positions are exact, and so is a value that a kernel has in float32, so the inputs' rounding excuses nothing.
        """
        real, limit = _rms(self.evidence.errors[self.index], None), UNSTABLE_RATIO_EXACT_INPUTS
        if real <= limit * _rms(self._final_rounding, None) or bits(self.dtype) >= bits(self._conventional_dtype):
            return
        if any(role.is_exact for role in self.dataflow.rounding_steps) and not self._has_trivial_result:
            unavoidable = self._final_rounding.hypot(self._conventional_error)
            times = min(_rms(self._formula_error, None), MAX_EMULATED_ERROR_RATIO * real) / _rms(unavoidable, None)
            if times > limit and self.is_fixed_by_widening(lambda role: role.is_exact):
                yield ErrorRatio(times, limit)

    def is_fixed_by_widening(self, exempt: Callable[[OpRole], bool], weights: torch.Tensor | None = None) -> bool:
        """Returns whether most of the error goes away when the `exempt` steps work in the conventional dtype."""
        if not any(
            role.dtype and bits(role.dtype) < bits(self._conventional_dtype) and exempt(role)
            for role in self.dataflow.rounding_steps
        ):
            return False
        rest = self._error(
            lambda role, own: (
                max(own, self._conventional_dtype, key=bits) if exempt(role) else self._as_written(role, own)
            )
        )
        return _rms(rest, weights) < _rms(self._formula_error, weights) * FIXED_ERROR_SHARE

    def error_share_without(self, avoided: Collection[OpRole], weights: torch.Tensor | None) -> float:
        """Returns the share of the formula's error that is left if these steps don't round."""
        rest = self._error(lambda role, own: EXACT if role in avoided else self._as_written(role, own))
        return _rms(rest, weights) / whole if (whole := _rms(self._formula_error, weights)) else 1.0

    def other_side_advantage(self, ratio: ErrorRatio) -> float:
        """Returns how many times smaller the other side's error is at this precision, or 0 if it computes nothing."""
        evidence, other = self.evidence, 1 - self.index
        if not self._other_computes:
            return 0.0
        errors = [
            self._unavoidable_without_conventions,
            emulated_error(evidence, other, self._other_dataflow, self._at_same_precision),
        ]
        if ratio.weights is not None and self.dtype == torch.float32:
            # PyTorch's own kernel may cancel in the same way, as its GELU does.
            with suppress(RuntimeError):
                errors.append(evidence.deviation(other, RoundingConfig("float32", in_float32=True)))
        return _rms(self._formula_error, ratio.weights) / max(_rms(error, ratio.weights) for error in errors)

    @property
    def _other_computes(self) -> bool:
        evidence, other = self.evidence, 1 - self.index
        return not evidence.opaque(other) and any(op.is_arithmetic and op.reads for op in evidence.ops[other])

    @cached_property
    def _other_dataflow(self) -> Dataflow:
        return Dataflow(self.evidence, 1 - self.index, self._test_code)

    def _at_same_precision(self, role: OpRole, own: torch.dtype) -> torch.dtype:
        """Chooses the dtypes that run the other side at this side's precision."""
        if role.running_sum and not role.running_sum.has_feedback:
            return EXACT
        return self._conventional_dtype if role.table else min(own, self.dtype, key=bits)

    def _as_written(self, role: OpRole, own: torch.dtype) -> torch.dtype:
        """Chooses each step's own dtype, except that a long sum in the conventional dtype counts as exact."""
        is_long = role.running_sum is not None and role.running_sum.additions >= LONG_SUM_TERMS
        return EXACT if is_long and bits(own) >= bits(self._conventional_dtype) else own

    def _by_convention(self, role: OpRole, own: torch.dtype) -> torch.dtype:
        """Chooses dtypes that leave only conventional rounding: tables, operands, requested casts, 16-bit state."""
        if role.table and not role.asked_for:
            return max(own, self._conventional_dtype, key=bits)
        state = (
            role.running_sum is not None
            and role.running_sum.has_feedback
            and bits(own) < bits(self._conventional_dtype)
        )
        return own if role.operand or role.asked_for or state else EXACT

    def _error(self, choice: _DtypeChoice) -> torch.Tensor:
        return emulated_error(self.evidence, self.index, self.dataflow, choice)

    def _expected_error(self, index: int, dataflow: Dataflow, choice: _DtypeChoice) -> torch.Tensor:
        """Returns the RMS of `emulated_error` over several ways for the roundings to fall."""
        config = RoundingConfig("expected formula", plan=_plan(dataflow, choice), stochastic_plan=True)
        draws = (self.evidence.deviation(index, config, draw) for draw in range(self._draw_count))
        return elementwise_rms(draws).nan_to_num(0.0, 0.0, 0.0) / STOCHASTIC_ERROR_RATIO

    @property
    def _draw_count(self) -> int:
        return INPUT_DRAWS[self.evidence.real[0].numel() > SMALL_RESULT_ELEMENTS]

    @cached_property
    def _formula_error(self) -> torch.Tensor:
        return self._error(self._as_written)

    @cached_property
    def _final_rounding(self) -> torch.Tensor:
        exact, dtype = (
            self.evidence.float64_results[self.index],
            min(self._side.working_dtype, self._conventional_dtype, key=bits),
        )
        spacing = ulp(exact.to(torch.complex128), dtype if self._side.ref.inexact else EXACT) / math.sqrt(12)
        return self.evidence.measured_part(spacing)

    @cached_property
    def _input_error(self) -> torch.Tensor:
        """Returns the error from moving each input by half an ulp. Whole numbers and other exact values don't move."""
        interpreter = self.evidence.interpreter
        given = {
            op
            for op in interpreter.ops
            if op in self._side.ops and not interpreter.computes(op) and op.kind is not Kind.EMPTY
        }
        config = RoundingConfig("inputs", perturbed_constants=given)
        return elementwise_rms(self.evidence.deviation(self.index, config, draw) for draw in range(self._draw_count))

    @cached_property
    def _unavoidable(self) -> torch.Tensor:
        return self._unavoidable_without_conventions.hypot(self._conventional_error)

    @cached_property
    def _unavoidable_without_conventions(self) -> torch.Tensor:
        return self._input_error.hypot(self._final_rounding)

    @cached_property
    def _conventional_error(self) -> torch.Tensor:
        return self._error(self._by_convention).abs()

    @property
    def _has_trivial_result(self) -> bool:
        """Returns whether the true result is a constant or one of the inputs, which leaves no unavoidable error."""
        evidence, other = self.evidence, 1 - self.index
        if evidence.sides[other].ops & set(evidence.inputs):
            given = all(op.traits.moves for op in evidence.ops[other])
        else:
            given = not evidence.opaque(other) and not looks_rounded(evidence.sides[other].ref.real)
        return given or evidence.result_rms(self.index) < _rms(evidence.errors[self.index], None) * ZERO_RESULT_SHARE


def emulated_error(evidence: Evidence, index: int, dataflow: Dataflow, choice: _DtypeChoice) -> torch.Tensor:
    """Returns a side's error when each of its steps rounds to the dtype chosen for it."""
    config = RoundingConfig("formula", plan=_plan(dataflow, choice))
    return evidence.minus(evidence.run_side(index, config), evidence.float64_results[index]).nan_to_num(0.0, 0.0, 0.0)


def _plan(dataflow: Dataflow, choice: _DtypeChoice) -> DtypePlan:
    return lambda step, own: choice(dataflow.roles[step], own) if step in dataflow.roles else EXACT


def _rms(error: torch.Tensor, weights: torch.Tensor | None) -> float:
    return norm_of(error if weights is None else error * weights).rms
