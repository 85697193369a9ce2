"""Checks each operator's real result against float64 on its real inputs.

The expected rounding error comes from float64 runs, so a kernel never sets its own allowance.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache

import torch

from tolbot.numerics.thresholds import (
    COARSE_HALF_ULPS,
    COARSE_INCONCLUSIVE_RATIO,
    CORRECTLY_ROUNDED_ULPS,
    EXCESS_ERROR_LIMITS,
    KERNEL_DRAWS,
    MIN_RMS_ELEMENTS,
    OP_ERROR_LIMITS,
    OP_INCONCLUSIVE_RATIO,
    OPERATOR_DRAWS,
    SMALL_RESULT_ELEMENTS,
    TIE_ERROR_RATIO,
    TIE_SHARE,
    WRONG_SCALE_SHARE,
)
from tolbot.shadow.analysis.compact import compact
from tolbot.shadow.analysis.error_norms import difference, elementwise_rms, norm_of, scale_bias
from tolbot.shadow.analysis.execute import Buffers, InputTransform, execute, real_value
from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO, StochasticRounder
from tolbot.shadow.analysis.trace_evaluators import stochastic
from tolbot.shadow.tape.budget import Budget
from tolbot.shadow.tape.ops import Kind, Op, Ref
from tolbot.shadow.tape.tf32 import WORST_TRUNCATION
from tolbot.shadow.tape.trace import NoFloat64Error, TraceOptions, evaluate_as_declared
from tolbot.tensors.chunks import iter_chunks
from tolbot.tensors.dtypes import bits, ulp, widened

_UNIFORM = 1 / math.sqrt(3)
_HALF_ULP = _UNIFORM / 2
# In elements: from what size an error is stored in bfloat16, and from what size a cast is large.
_WORTH_COMPRESSING, _LARGE = 1 << 10, 1 << 18
# How many float64 copies an op check holds at its peak.
_COPIES_OF_INPUTS, _COPIES_OF_OUTPUTS = 2, 9


class OpStatus(IntEnum):
    """Whether rounding explains an operator's error."""

    SOUND = 0
    INCONCLUSIVE = 1  # Explained only if the kernel rounds its intermediate values coarsely.
    BROKEN = 2


@dataclass
class OpCheck:
    """The result of checking one operator."""

    # False for an operator that cannot run in float64. For a traced kernel, `why_not` gives the reason.
    runs: bool = True
    why_not: str | None = None
    # Describes how many of a Triton launch's programs were traced, if not all were.
    sample: str | None = None
    status: OpStatus = OpStatus.SOUND
    # Its error as a multiple of the expected one, and the dtype of the output that has that error.
    error_ratio: float = 0.0
    dtype: torch.dtype = torch.float64
    # For each output: the real result minus the exact one.
    residuals: dict[Ref, torch.Tensor] = field(default_factory=dict)
    # For each output that isn't correctly rounded: the standard deviation of the error that the kernel adds internally.
    internal_errors: dict[Ref, torch.Tensor] = field(default_factory=dict)
    overflowed: bool = False
    # It rounded whole numbers, such as positions.
    lost_integers: bool = False
    # It is a copy or a correctly rounded cast of a large tensor, such as a weight. Its residual is not kept.
    plain_cast: bool = False
    # Whether any result differs from the exact one.
    has_error: bool = False

    def record_fault(self, status: OpStatus, ratio: float, dtype: torch.dtype) -> None:
        """Records a fault in one output, keeping the worst status and the largest ratio."""
        self.status = max(self.status, status)
        if ratio >= self.error_ratio:
            self.error_ratio, self.dtype = ratio, dtype


class OpChecker:
    """Checks operators on demand, and caches the results."""

    def __init__(self, budget: Budget, *, allow_sampled: bool = False, measures: bool = True) -> None:
        """With `allow_sampled`, a launch runs even if only some of its programs were traced. The rest give NaN.

        Unless it `measures`, the checker only finds out which operators can run in float64.
        """
        self.budget, self.allow_sampled, self._measures = budget, allow_sampled, measures
        self._known: dict[Op, OpCheck] = {}

    def check(self, op: Op) -> OpCheck:
        if op not in self._known:
            op_check = OpCheck()
            try:
                # Plain arithmetic always runs in float64.
                if op.kind is Kind.COMPUTED and (self._measures or not op.traits.correctly_rounded):
                    self._check_compactly(op, op_check)
            except NoFloat64Error as error:
                op_check.runs, op_check.why_not = False, str(error)
            except (RuntimeError, TypeError, ValueError, IndexError):
                op_check.runs = False
            self._known[op] = op_check
        return self._known[op]

    def without_measuring(self) -> "OpChecker":
        """Returns a checker that has this one's results, and doesn't measure further operators."""
        checker = OpChecker(self.budget, allow_sampled=self.allow_sampled, measures=False)
        checker._known = dict(self._known)
        return checker

    def assume(self, op: Op, op_check: OpCheck) -> None:
        """Sets an operator's result without checking it."""
        self._known[op] = op_check

    def possible_internal_errors(self, op: Op, dtype: torch.dtype) -> dict[Ref, torch.Tensor]:
        """Returns the error that another correct kernel in `dtype` might add to each output before rounding it."""
        if not op.is_arithmetic or op.traits.correctly_rounded or (bits(dtype) < 24 and not op.tf32):
            return {}
        small = compact(op)
        exact = execute(small, real_value)
        return {
            ref: _compressed(self._inner_error(small, own, exact, _fine_jitter(small, own, dtype)), ref)
            for ref, own in zip(op.outputs, small.outputs, strict=True)
            if ref.inexact
        }

    def _check_compactly(self, op: Op, op_check: OpCheck) -> None:
        """Checks an operator within the memory budget, on compact copies of its operands."""
        if is_a_large_cast(op) and _is_plain_cast(op.inputs[-1].real, op.outputs[0].real):
            op_check.plain_cast, op_check.has_error = True, bits(op.outputs[0].dtype) < bits(op.inputs[-1].dtype)
            return
        small = compact(op)
        given, made = (sum(ref.version.length for ref in refs if ref.version) for refs in (small.inputs, small.outputs))
        self.budget.ensure_available(8 * (_COPIES_OF_INPUTS * given + _COPIES_OF_OUTPUTS * made))
        self._check_outputs(small, op_check)
        op_check.has_error = bool(op_check.residuals)
        originals = dict(zip(small.outputs, op.outputs, strict=True))
        op_check.residuals, op_check.internal_errors = (
            {originals[ref]: _compressed(error, ref) for ref, error in errors.items()}
            for errors in (op_check.residuals, op_check.internal_errors)
        )
        self.budget.spend(
            sum(error.nbytes for error in (*op_check.residuals.values(), *op_check.internal_errors.values()))
        )

    def _check_outputs(self, op: Op, op_check: OpCheck) -> None:
        op_check.sample = op.trace.sample if op.trace else None
        if op_check.sample and not self.allow_sampled:
            raise NoFloat64Error(f"it is too large; only {op_check.sample} were followed")
        exact = execute(op, real_value)
        op_check.lost_integers = bool(op.trace and any(node.lost_integers for node in op.trace.nodes))
        trials = cache(lambda: _trials(op))
        for ref in op.outputs if self._measures else ():
            if ref.inexact and ref.version and math.prod(ref.size) and not op.traits.discrete:
                self._check_output(op, ref, exact, op_check, trials)

    def _check_output(
        self, op: Op, ref: Ref, buffers: Buffers, op_check: OpCheck, trials: Callable[[], list[Buffers]]
    ) -> None:
        """Compares one real output with the exact one, and records its residual, internal error and status."""
        assert ref.version
        exact, real = ref.view(buffers[ref.version]), widened(ref.real)
        residual = difference(real, exact)
        if op.trace and op.trace.sample:
            residual.masked_fill_(exact.isnan(), 0)
        if not residual.sum().isfinite():
            overflow = real.isinf() & exact.isfinite() & (real == widened(exact.to(ref.dtype)))
            op_check.overflowed |= bool(overflow.any())
            residual = residual.masked_fill(overflow, 0)
        if not residual.any():
            return
        if op.traits.ambiguous:
            op_check.internal_errors[ref] = ulp(exact.abs().amax(), ref.dtype).expand(ref.size) * _inner_ulps(op, ref)
            return
        op_check.residuals[ref] = residual
        if op.traits.may_round_integers and not exact.is_complex():
            op_check.lost_integers |= bool((exact == exact.round()).all()) and exact.numel() > 1
        spacing = ulp(exact, ref.dtype)
        worst = float((residual.abs() / spacing).amax())
        if worst <= 1:
            if worst > CORRECTLY_ROUNDED_ULPS:
                op_check.internal_errors[ref] = spacing * _HALF_ULP
            return
        rounding = spacing * _HALF_ULP
        if op.trace:
            _check_traced_output(
                op, ref, residual, [ref.view(trial[ref.version]) - exact for trial in trials()], rounding, op_check
            )
            return
        coarse = op.traits.rounds_inside
        allowed = self._inner_error(op, ref, buffers, (_coarse_jitter if coarse else _fine_jitter)(op, ref, ref.dtype))
        error, expected = norm_of(residual), norm_of(allowed.hypot(rounding))
        # An allowance that the kernel did not use must not excuse other errors.
        op_check.internal_errors[ref] = allowed * min(error.rms / expected.rms, 1.0) if expected.rms else allowed
        if not error.within(expected.scaled(*OP_ERROR_LIMITS)):
            lenient = self._inner_error(op, ref, buffers, _lenient_jitter(op, ref)).hypot(rounding)
            inconclusive = error.within(norm_of(lenient).scaled(*OP_ERROR_LIMITS)) or (
                coarse and error.ratio_to(expected) < COARSE_INCONCLUSIVE_RATIO
            )
            op_check.record_fault(
                OpStatus.INCONCLUSIVE if inconclusive else OpStatus.BROKEN, error.ratio_to(expected), ref.dtype
            )
        elif coarse and not op.tf32 and _is_scaled(residual, exact, error.rms, COARSE_HALF_ULPS * _half_ulp(op, ref)):
            op_check.record_fault(OpStatus.INCONCLUSIVE, error.ratio_to(norm_of(rounding)), ref.dtype)

    def _inner_error(self, op: Op, ref: Ref, exact: Buffers, jitter: float) -> torch.Tensor:
        """Estimates a correct kernel's error at each element.

        It perturbs the inputs and the result by a relative `jitter`, which shows cancellation and ill-conditioning.
        """
        version = ref.version
        assert version
        result = ref.view(exact[version])
        rounder = StochasticRounder("vetting", op.index, jitter)
        draws = OPERATOR_DRAWS[result.numel() > SMALL_RESULT_ELEMENTS]
        # In a matmul, the partial sums of a large result are large all the way, and each is rounded.
        share = 1.0 if op.traits.multiplicands and not op.traits.rounds_inside else _UNIFORM
        total = (result.abs() * (jitter * share)).nan_to_num_(0.0, 0.0, 0.0)

        def perturb(_: str, tensor: torch.Tensor) -> torch.Tensor:
            return rounder.perturb(tensor, jitter)

        trials: list[tuple[InputTransform | None, Mapping[float, float], float]] = [(perturb, {}, draws**-0.5)] * draws
        trials += [(WORST_TRUNCATION, {}, 1.0)] if op.tf32 else []
        # A kernel receives Python scalars in float32, and a power amplifies that rounding.
        numbers = {n: float(torch.tensor(n).float()) for n in op.arguments.values() if type(n) is float}
        if (
            bits(ref.dtype) < 53
            and result.numel()
            and not op.traits.multiplicands
            and numbers.keys() - numbers.values()
        ):
            trials.append((None, numbers, 1.0))
        for transform, scalars, weight in trials:
            try:
                moved = ref.view(execute(op, real_value, transform, numbers=scalars)[version])
            except RuntimeError:
                continue  # The perturbed input is outside the operator's domain.
            total = total.hypot((moved - result).abs().nan_to_num_(0.0, 0.0, 0.0) * weight)
        return total


def is_a_large_cast(op: Op) -> bool:
    """Returns whether the operator copies or casts one whole large storage into another, element for element."""
    if not op.traits.moves or len(op.reads) != 1 or len(op.outputs) != 1 or not op.inputs:
        return False
    given, made = op.inputs[-1], op.outputs[0]
    whole = all(
        r.version and r.version.length == math.prod(r.size) >= _LARGE and r.dtype.is_floating_point
        for r in (given, made)
    )
    return whole and (given.size, given.stride) == (made.size, made.stride)


def _is_plain_cast(given: torch.Tensor, made: torch.Tensor) -> bool:
    """Returns whether a cast is correctly rounded, and neither overflows nor narrows a tensor of whole numbers."""
    narrows, fractions = bits(made.dtype) < bits(given.dtype), False
    for _, (source, result) in iter_chunks(given, made):
        if not torch.equal(source.to(made.dtype).view(torch.uint8), result.view(torch.uint8)):
            return False
        if narrows and not result.float().sum().isfinite():
            return False
        fractions = fractions or bool(source.double().frac().any())
    return fractions or not narrows


def _compressed(error: torch.Tensor, ref: Ref) -> torch.Tensor:
    """Shrinks a large error tensor to bfloat16, since three digits of an error are enough."""
    return (
        error.bfloat16()
        if error.numel() >= _WORTH_COMPRESSING and ref.dtype.is_floating_point and bits(ref.dtype) < 53
        else error
    )


def _trials(op: Op) -> list[Buffers]:
    """Runs a traced kernel on its real inputs: once correctly rounded, then several times with stochastic rounding."""
    draws = KERNEL_DRAWS[max(math.prod(ref.size) for ref in op.outputs) > SMALL_RESULT_ELEMENTS]
    evaluators = [
        evaluate_as_declared,
        *(stochastic(StochasticRounder("vetting", op.index, draw)) for draw in range(draws)),
    ]
    return [execute(op, real_value, inside=TraceOptions(evaluate)) for evaluate in evaluators]


def _check_traced_output(
    op: Op, ref: Ref, residual: torch.Tensor, errors: list[torch.Tensor], rounding: torch.Tensor, op_check: OpCheck
) -> None:
    """Checks a traced kernel's real output against runs of its trace.

    Its float64 result only shows that the source is right. This alone shows a race, or wrong generated code.
    """
    allowed = torch.maximum(elementwise_rms(errors[:1]), elementwise_rms(errors[1:]) / STOCHASTIC_ERROR_RATIO)
    error, expected = norm_of(residual), norm_of(torch.maximum(allowed, rounding * (residual != 0)))
    beyond_final_rounding = (allowed.square() - rounding.square()).clamp_(min=0).sqrt_()
    op_check.internal_errors[ref] = beyond_final_rounding * min(error.rms / expected.rms, 1.0)
    if not error.within(expected.scaled(*OP_ERROR_LIMITS)):
        assert op.trace and op.kernel
        # The real kernel may have decided a near tie the other way.
        flips = (
            op.trace.has_decisions
            and float((residual.abs() > TIE_ERROR_RATIO * expected.worst).double().mean()) < TIE_SHARE
        )
        clear = error.ratio_to(expected) > EXCESS_ERROR_LIMITS[1] and not op.kernel.caveat and not flips
        op_check.record_fault(OpStatus.BROKEN if clear else OpStatus.INCONCLUSIVE, error.ratio_to(expected), ref.dtype)


def _is_scaled(residual: torch.Tensor, exact: torch.Tensor, error: float, one_ulp: float) -> bool:
    """Returns whether the error is mostly a wrong scale factor.

    A kernel that rounds internally has a wide allowance for scatter, which must not cover that.
    """
    factor = abs(scale_bias(residual, exact))
    return (
        exact.numel() >= MIN_RMS_ELEMENTS
        and factor > one_ulp
        and factor * norm_of(exact).rms > WRONG_SCALE_SHARE * error
    )


def _fine_jitter(op: Op, ref: Ref, dtype: torch.dtype) -> float:
    """Returns the relative perturbation for a kernel that works in at least float32."""
    return _inner_ulps(op, ref) * 2.0 ** (1 - max(bits(dtype), 24))


def _inner_ulps(op: Op, ref: Ref) -> float:
    return op.kernel.inner_ulps(op, ref) if op.kernel else 1.0


def _coarse_jitter(op: Op, ref: Ref, dtype: torch.dtype) -> float:
    """Returns the relative perturbation for a kernel that keeps intermediate values in its operands' dtype."""
    return max(COARSE_HALF_ULPS * _half_ulp(op, ref), _fine_jitter(op, ref, dtype))


def _lenient_jitter(op: Op, ref: Ref) -> float:
    """Returns the relative perturbation up to which an operator is inconclusive rather than broken."""
    return max(_half_ulp(op, ref), OP_INCONCLUSIVE_RATIO * _fine_jitter(op, ref, ref.dtype))


def _half_ulp(op: Op, ref: Ref) -> float:
    """Returns half an ulp, as a relative error, of the narrowest dtype among the inputs and this output."""
    return 2.0 ** -min(bits(other.dtype) for other in (ref, *op.inputs))
