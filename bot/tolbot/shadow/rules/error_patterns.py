"""Error patterns that rounding doesn't produce.

Finding one makes an opaque kernel's verdict inconclusive, even if its error is no larger than expected.
"""

import math
from contextlib import suppress
from dataclasses import replace

import torch

from tolbot.numerics.formats import FLOAT32
from tolbot.numerics.thresholds import (
    CANCELLATION_ULPS,
    ESTIMATE_SAFETY_FACTOR,
    MIN_RMS_ELEMENTS,
    OUTLIER_RATIO,
    SCALE_BIAS_HALF_ULPS,
    SCALE_BIAS_RATIO,
    UNUSUAL_ERROR_LIMITS,
)
from tolbot.shadow.analysis.error_norms import (
    ErrorNorm,
    elementwise_rms,
    norm_of,
    scale_bias,
    side_differences,
    typical_norm,
)
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.op_names import format_amount, format_index
from tolbot.shadow.analysis.opaque import OpaqueMeasurement
from tolbot.shadow.tape.imported_values import OUTSIDE
from tolbot.shadow.tape.ops import Op, descendants
from tolbot.tensors.dtypes import bits, widened


class ErrorPatterns:
    """The tests for such patterns in one opaque side. Each returns a description of what it found, or None."""

    def __init__(self, evidence: Evidence, index: int, dtype: torch.dtype, measured: OpaqueMeasurement) -> None:
        self._evidence, self._kernel, self._other = evidence, index, 1 - index
        self._dtype, self._measured, self._error = dtype, measured, measured.error
        self._truth = evidence.measured_part(evidence.float64_results[self._other])
        # The expected rounding error at each element.
        self._local_error = elementwise_rms(measured.draws).hypot(evidence.spacing(index) / math.sqrt(12))
        # Kernels work in float32 at least, where a fast form of `exp` may be off by an ulp.
        self._inner_ulp = 2.0 ** (1 - max(bits(dtype), FLOAT32.bits))

    def describe_first(self) -> str | None:
        """Describes the first pattern found, in words that follow "That is N× the expected rounding error, but"."""
        return (
            self._outlier()
            or self._bias()
            or self._wrong_where_small()
            or self._worse_than_pytorch()
            or self._masked_by_later_ops()
        )

    def _outlier(self) -> str | None:
        """Looks for an element whose error is far above both its own and the typical expected rounding error."""
        times = float((self._error.abs() / (self._local_error + self._measured.expected_error.rms)).amax())
        return f"one element has {times:.0f}× the rounding error expected there" if times > OUTLIER_RATIO else None

    def _bias(self) -> str | None:
        """Looks for a wrong scale factor.

        One rounded constant may scale the result by half an ulp. numpy and Python hold theirs in float32 or wider.
        """
        outside = all(op.name == OUTSIDE for op in self._evidence.opaque(self._kernel))
        constant = 2.0 ** -max(bits(self._dtype), FLOAT32.bits * outside)
        truth, allowed = self._truth, SCALE_BIAS_HALF_ULPS * constant + self._inner_ulp
        bias = scale_bias(self._error, truth)
        if abs(bias) <= allowed + SCALE_BIAS_RATIO * max(abs(scale_bias(draw, truth)) for draw in self._measured.draws):
            return None
        return f"the result is systematically too {'large' if bias > 0 else 'small'}, by a relative {abs(bias):.2g}"

    def _wrong_where_small(self) -> str | None:
        """Looks for a small element that is wrong, which the rounding error of large elements would hide.

        An element that is small because its terms are, and not because they cancel, has a small rounding error.
        """
        evidence, other = self._evidence, self._other
        data = (
            op
            for op in evidence.sides[other].ops & set(evidence.interpreter.ops)
            if not evidence.interpreter.computes(op)
        )
        given = max((norm_of(widened(ref.real)).rms for op in data for ref in op.outputs if ref.inexact), default=1.0)
        # A correct kernel may cancel where the reference doesn't, as `1 + tanh(x)` and an FFT do.
        median = float(self._truth.abs().nan_to_num(0.0, 0.0, 0.0).median())
        cancelled = CANCELLATION_ULPS * self._inner_ulp * min(evidence.result_rms(other), max(given, median, 1.0))
        beyond = (self._error.abs() - cancelled).masked_fill(~evidence.failing, 0)
        if not (beyond > ESTIMATE_SAFETY_FACTOR * self._local_error).any():
            return None
        try:
            terms = elementwise_rms(
                evidence.draws(RoundingConfig("terms", perturbation=2.0 ** (1 - bits(self._dtype))))[other]
            )
        except RuntimeError:  # The perturbation moved a value out of an operator's domain.
            return None
        times = (beyond / self._local_error.hypot(terms)).flatten()
        at = int(times.argmax())
        if times[at] <= ESTIMATE_SAFETY_FACTOR:
            return None
        place = format_index(at, beyond.shape)
        return f"element {place} has {format_amount(float(times[at]))}× the rounding error expected there"

    def _worse_than_pytorch(self) -> str | None:
        """Looks for a float32 error far above that of PyTorch's own kernels.

        The expected rounding error allows for the worst order of summation, and a subtle bug could hide in that margin.
        """
        evidence, error, usual = self._evidence, _robust_norm(self._error), self._measured.min_expected_error
        if bits(self._dtype) != bits(torch.float32) or error.within(usual.scaled(*UNUSUAL_ERROR_LIMITS)):
            return None
        with suppress(RuntimeError):  # An operator may refuse float32 inputs with a float64 output.
            usual = usual.at_least(
                typical_norm([evidence.deviation(self._other, RoundingConfig("float32", in_float32=True))])
            )
        usual = usual.at_least(
            typical_norm(
                evidence.draws(RoundingConfig("usual", "stochastic", recast=self._measured.config.recast))[self._other]
            )
        )
        if error.within(usual.scaled(*UNUSUAL_ERROR_LIMITS)):
            return None
        return f"{format_amount(error.ratio_to(usual))}× the error of PyTorch's own float32 kernels"

    def _masked_by_later_ops(self) -> str | None:
        """Looks for an error that is hidden by the rounding of the operators after the kernel.

        Where both sides end in the same visible operators, such as a sum, their rounding excuses nothing.
        """
        evidence, config = self._evidence, self._measured.config
        opaque_ops = evidence.opaque(self._kernel)
        later = [op for op in descendants(evidence.ops[self._kernel], opaque_ops) if op.is_arithmetic]
        theirs = [op for op in evidence.ops[self._other] if op.is_arithmetic][-len(later) :]
        if not later or list(map(_name_and_shapes, later)) != list(map(_name_and_shapes, theirs)):
            return None
        ends = descendants(evidence.ops[self._kernel], later) + descendants(evidence.ops[self._other], theirs)
        exact = dict.fromkeys(ends, torch.float64)
        slack = {
            ref: most for ref, most in config.internal_errors.items() if ref.version and ref.version.op not in exact
        }
        config = replace(config, recast={**config.recast, **exact}, internal_errors=slack)
        draws = evidence.draws(replace(config, perturbed_constants={*config.perturbed_constants, *opaque_ops}))
        usual = typical_norm(side_differences(draws))
        usual = usual.at_least(
            typical_norm([evidence.deviation(self._other, RoundingConfig("ideal", "nearest", recast=config.recast))])
        )
        usual = usual.at_least(typical_norm([self._truth]).scaled(self._inner_ulp / 2))
        error = _robust_norm(evidence.minus(*evidence.float64_results))
        if error.within(usual.scaled(*UNUSUAL_ERROR_LIMITS)):
            return None
        return f"{format_amount(error.ratio_to(usual))}× without the rounding of the operators after the kernel"


def _robust_norm(error: torch.Tensor) -> ErrorNorm:
    """Returns the error's norm, with the RMS left at zero for few elements, where it is as random as the maximum."""
    size = norm_of(error)
    return size if error.numel() >= MIN_RMS_ELEMENTS else ErrorNorm(0.0, size.worst)


def _name_and_shapes(op: Op) -> object:
    return op.name, [ref.size for ref in op.outputs]
