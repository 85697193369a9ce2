"""Shapes that rounding doesn't have. They cast doubt on an opaque kernel whose error is within its yardstick."""

import math
from contextlib import suppress
from dataclasses import replace

import torch

from tolbot.numerics.formats import FLOAT32
from tolbot.numerics.thresholds import (
    BEYOND_CHANCE,
    ENOUGH_FOR_AN_RMS,
    MAY_CANCEL,
    OUTLIER,
    ROUNDED_CONSTANT,
    SCALED_BY_CHANCE,
    UNUSUAL,
)
from tolbot.shadow.analysis.error_norms import ErrorNorm, between, norm_of, scale_bias, spread, typical
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.analysis.op_names import amount, element
from tolbot.shadow.analysis.opaque import OpaqueError
from tolbot.shadow.tape.imported_values import OUTSIDE
from tolbot.shadow.tape.ops import Op, descendants
from tolbot.tensors.dtypes import bits, widened


class ErrorPatterns:
    def __init__(self, evidence: Evidence, index: int, dtype: torch.dtype, measured: OpaqueError) -> None:
        self._evidence, self._kernel, self._other = evidence, index, 1 - index
        self._dtype, self._measured, self._error = dtype, measured, measured.error
        # What rounding explains at each element.
        self._local = spread(measured.draws).hypot(evidence.spacing(index) / math.sqrt(12))
        # Kernels work in float32 at least, where a fast form of `exp` may be off by an ulp.
        self._inner_ulp = 2.0 ** (1 - max(bits(dtype), FLOAT32.bits))

    def first(self) -> str | None:
        """In words."""
        return self._outlier() or self._bias() or self._wrong_where_small() or self._unusual() or self._masked_later()

    def _outlier(self) -> str | None:
        times = float((self._error.abs() / (self._local + self._measured.yardstick.rms)).amax())
        return f"one element errs {times:.0f}× as much as rounding explains there" if times > OUTLIER else None

    def _bias(self) -> str | None:
        """One rounded constant may scale the result by half an ulp. numpy and Python hold theirs in float32 or more."""
        outside = all(op.name == OUTSIDE for op in self._evidence.opaque(self._kernel))
        constant = 2.0 ** -max(bits(self._dtype), FLOAT32.bits * outside)
        truth, allowed = self._evidence.twins[self._other], ROUNDED_CONSTANT * constant + self._inner_ulp
        found = scale_bias(self._error, truth)
        if abs(found) <= allowed + SCALED_BY_CHANCE * max(
            abs(scale_bias(draw, truth)) for draw in self._measured.draws
        ):
            return None
        return f"its result is {abs(found):.2g} too {'large' if found > 0 else 'small'} in proportion"

    def _wrong_where_small(self) -> str | None:
        """An element that is small because its terms are, and not because they cancel, has a small rounding error."""
        evidence, other = self._evidence, self._other
        data = (op for op in evidence.sides[other].ops & set(evidence.program.ops) if not evidence.program.computes(op))
        given = max((norm_of(widened(ref.real)).rms for op in data for ref in op.outputs if ref.inexact), default=1.0)
        # A correct kernel may cancel where the reference doesn't, as `1 + tanh(x)` and an FFT do.
        middling = float(evidence.twins[other].abs().nan_to_num(0.0, 0.0, 0.0).median())
        cancelled = MAY_CANCEL * self._inner_ulp * min(evidence.scale(other), max(given, middling, 1.0))
        beyond = (self._error.abs() - cancelled).masked_fill(~evidence.failing, 0)
        if not (beyond > BEYOND_CHANCE * self._local).any():
            return None
        try:
            terms = spread(evidence.draws(RoundingConfig("terms", perturbation=2.0 ** (1 - bits(self._dtype))))[other])
        except RuntimeError:  # Moved out of an operator's domain.
            return None
        times = (beyond / self._local.hypot(terms)).flatten()
        at = int(times.argmax())
        if times[at] <= BEYOND_CHANCE:
            return None
        place = element(at, beyond.shape)
        return f"element {place} errs {amount(float(times[at]))}× as much as rounding explains there"

    def _unusual(self) -> str | None:
        """In float32 the yardstick allows the worst order of summation, and a faint fault could hide in that room."""
        evidence, error, usual = self._evidence, _robust(self._error), self._measured.least
        if bits(self._dtype) != bits(torch.float32) or error.within(usual.scaled(*UNUSUAL)):
            return None
        with suppress(RuntimeError):  # An operator refuses float32 beside the float64 that it writes to.
            usual = usual.at_least(
                typical([evidence.deviation(self._other, RoundingConfig("float32", in_float32=True))])
            )
        usual = usual.at_least(
            typical(evidence.draws(RoundingConfig("usual", "chance", recast=self._measured.lane.recast))[self._other])
        )
        if error.within(usual.scaled(*UNUSUAL)):
            return None
        return f"it errs {amount(error.times(usual))}× as much as PyTorch's own float32 kernels do there"

    def _masked_later(self) -> str | None:
        """Where both sides end in the same visible operators, such as a sum, their rounding excuses nothing."""
        evidence, lane = self._evidence, self._measured.lane
        unseen = evidence.opaque(self._kernel)
        later = [op for op in descendants(evidence.ops[self._kernel], unseen) if op.is_arithmetic]
        theirs = [op for op in evidence.ops[self._other] if op.is_arithmetic][-len(later) :]
        if not later or list(map(_outline, later)) != list(map(_outline, theirs)):
            return None
        ends = descendants(evidence.ops[self._kernel], later) + descendants(evidence.ops[self._other], theirs)
        exact = dict.fromkeys(ends, torch.float64)
        slack = {ref: most for ref, most in lane.slack.items() if ref.version and ref.version.op not in exact}
        lane = replace(lane, recast={**lane.recast, **exact}, slack=slack)
        draws = evidence.draws(replace(lane, loose_constants={*lane.loose_constants, *unseen}))
        usual = typical(between(draws))
        usual = usual.at_least(
            typical([evidence.deviation(self._other, RoundingConfig("ideal", "nearest", recast=lane.recast))])
        )
        usual = usual.at_least(typical([evidence.twins[self._other]]).scaled(self._inner_ulp / 2))
        error = _robust(evidence.minus(*evidence.twins))
        if error.within(usual.scaled(*UNUSUAL)):
            return None
        return f"without the rounding of the operators after it, that is {amount(error.times(usual))}×"


def _robust(error: torch.Tensor) -> ErrorNorm:
    """The RMS of a few elements is as much a matter of chance as their worst."""
    size = norm_of(error)
    return size if error.numel() >= ENOUGH_FOR_AN_RMS else ErrorNorm(0.0, size.worst)


def _outline(op: Op) -> object:
    return op.name, [ref.size for ref in op.outputs]
