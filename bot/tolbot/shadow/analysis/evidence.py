"""Measures both sides of a check against their float64 results, and estimates their expected rounding error."""

import math
from collections.abc import Callable, Collection
from functools import cached_property, reduce

import torch

from tolbot.model.entries import Tolerance
from tolbot.numerics.criteria import RATIO_RULE, criterion_of
from tolbot.numerics.thresholds import DRAWS_BY_SIZE, LARGE_MODEL_WEIGHTS, MIN_DRAWS
from tolbot.shadow.analysis.error_norms import (
    ErrorNorm,
    difference,
    elementwise_rms,
    norm_of,
    side_differences,
    typical_norm,
)
from tolbot.shadow.analysis.execute import Buffers
from tolbot.shadow.analysis.interpreter import Interpreter, RoundingConfig, decides_inside
from tolbot.shadow.analysis.mask_values import find_masks
from tolbot.shadow.analysis.op_check import OpChecker, OpStatus
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.python_scalars import numbers_in, scalar_uncertainty
from tolbot.shadow.analysis.quantizers import SkippedRounding
from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO
from tolbot.shadow.tape.ops import Kind, Op, Ref, ancestors, in_order
from tolbot.shadow.tape.storages import REINTERPRETED
from tolbot.tensors.dtypes import bits, literal_precision, ulp, widened

# How many float64 copies of an operand the rules hold at their peak.
_COPIES_OF_AN_OPERAND = 22


class Evidence:
    """The measurements of one comparison, each computed on first use. Lists hold one item for each side."""

    def __init__(
        self,
        sides: list[Side],
        tolerance: Tolerance,
        inputs: Collection[Op],
        checker: OpChecker,
        deadline: float,
        adopted: Collection[Op] = (),
        *,
        without_masks: bool = False,
    ) -> None:
        """Sets up the interpreters. `adopted` operators came from outside the tape, but count as data all the same."""
        self._adopted, self._deadline = adopted, deadline
        self.tolerance = tolerance
        self.sides, self.inputs, self.checker = sides, inputs, checker
        self.interpreter = Interpreter([side.ref for side in sides], inputs, checker, deadline)
        self._side_interpreters = [Interpreter([side.ref], inputs, checker, deadline) for side in sides]
        elements = math.prod(sides[0].ref.size)
        checker.budget.ensure_available(
            8 * (_COPIES_OF_AN_OPERAND * elements + max(side.peak_elements for side in self._side_interpreters))
        )
        self.ops = [[op for op in self.interpreter.ops if op in side.ops and op not in inputs] for side in sides]
        self.real = [widened(side.ref.real) for side in sides]
        self.is_large_model = (
            sum(ref.version.length for op in self.interpreter.ops if op.weight for ref in op.outputs if ref.version)
            > LARGE_MODEL_WEIGHTS
        )
        self._draw_count = next(
            (count for most, count in DRAWS_BY_SIZE[: -1 if self.is_large_model else None] if elements <= most),
            MIN_DRAWS,
        )
        # Elements that are infinite or NaN are left out of every measurement.
        finite = self.real[0].isfinite() & self.real[1].isfinite()
        if checker.allow_sampled:
            finite &= ~(self.float64_results[0].isnan() | self.float64_results[1].isnan())
        self.is_empty = not finite.any()
        self._ignored = None if finite.all() else ~finite
        # Whether the measurements take in mask values, whose rounding may hide an error in the other elements.
        self.includes_masks = False
        if (masks := find_masks(*self.real)) is not None:
            left_out = masks if without_masks else masks & self._is_beyond_doubt()
            self._ignored, self.includes_masks = ~finite | left_out, not torch.equal(left_out, masks)

    def _is_beyond_doubt(self) -> torch.Tensor:
        """Returns the elements that pass, and are within an ulp in float64, as two dtypes' `finfo.min` are."""
        precision = min(bits(torch.float32), *(bits(side.working_dtype) for side in self.sides))
        gap = self.minus(*self.float64_results).abs()
        return ~self.failing & (gap <= self.real[1].abs().double() * 2.0 ** (1 - precision))

    @cached_property
    def is_unquantized(self) -> bool:
        """Returns whether the float64 run skips a quantizer, which then counts as rounding."""
        return any(isinstance(op.kernel, SkippedRounding) for op in self.interpreter.ops)

    @cached_property
    def is_in_float64(self) -> bool:
        return all(bits(side.working_dtype) >= bits(torch.float64) for side in self.sides)

    def kind(self, op: Op) -> Kind:
        """Returns the operator's kind as taped, unless analysis has since found it to be data or opaque."""
        if op in self._adopted:
            return Kind.DATA
        if op.name == REINTERPRETED and op.reads[0].op in self.inputs and not op.outputs[0].inexact:
            return Kind.DATA
        return op.kind if op in self.inputs or self.checker.check(op).runs else Kind.OPAQUE

    def minus(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Subtracts two tensors of the operands' shape, giving zero at the elements that are left out."""
        return self.measured_part(difference(first, second))

    def measured_part(self, values: torch.Tensor) -> torch.Tensor:
        """Returns a tensor of the operands' shape, with zero at the elements that are left out."""
        return values if self._ignored is None else values.masked_fill(self._ignored, 0)

    @cached_property
    def limit(self) -> torch.Tensor:
        """Returns the difference that the check allows at each element. It is infinite under the ratio rule."""
        atol = math.inf if criterion_of(self.tolerance) is RATIO_RULE else self.tolerance.atol
        return atol + self.tolerance.rtol * self.real[1].abs().double()

    @cached_property
    def failing(self) -> torch.Tensor:
        """Returns a mask of the mismatched elements."""
        return self.minus(*self.real).abs() > self.limit

    @cached_property
    def float64_results(self) -> list[torch.Tensor]:
        """Returns each side's float64 result, computed with the real run's masks and indices."""
        return self.run(RoundingConfig("twin"))

    @cached_property
    def unfrozen_float64_results(self) -> list[torch.Tensor] | None:
        """Returns the float64 results with masks and indices recomputed too, or None if those lead to other shapes."""
        decides = any(
            op.traits.discrete or decides_inside(op) or not all(r.inexact for r in op.outputs)
            for op in self.interpreter.ops
            if self.interpreter.computes(op) and any(ref.inexact for ref in op.inputs)
        )
        try:
            return (
                self.run(RoundingConfig("free", frozen=False))
                if decides and not self.checker.allow_sampled
                else self.float64_results
            )
        except (RuntimeError, IndexError):
            return None

    @cached_property
    def errors(self) -> list[torch.Tensor]:
        """Returns each side's real result minus its float64 result."""
        return [self.minus(real, exact) for real, exact in zip(self.real, self.float64_results, strict=True)]

    def deviation(self, index: int, config: RoundingConfig, draw: int = 0) -> torch.Tensor:
        """Returns one side's result under a config, minus its float64 result."""
        return self.minus(self._side_interpreters[index].run(config, draw)[0], self.float64_results[index])

    def run(self, config: RoundingConfig, watch: Callable[[Op, Buffers], None] | None = None) -> list[torch.Tensor]:
        """Runs one side after the other, so that the data they share need not stay in memory in between."""
        return [side.run(config, watch=watch)[0] for side in self._side_interpreters]

    @property
    def flipped(self) -> list[Op]:
        """Returns the operators whose decisions may have come out differently in `unfrozen_float64_results`."""
        return in_order({op for side in self._side_interpreters for op in side.flipped})

    def float64_results_of(self, refs: list[Ref]) -> list[torch.Tensor]:
        """Returns the float64 results of any other tensors, from the same inputs."""
        return Interpreter(refs, self.inputs, self.checker, self._deadline).run(RoundingConfig("twin"))

    def run_side(self, index: int, config: RoundingConfig) -> torch.Tensor:
        return self._side_interpreters[index].run(config)[0]

    def draws(self, config: RoundingConfig) -> list[list[torch.Tensor]]:
        """Returns several deviations of each side. Stochastic ones are scaled down to match rounding to nearest."""
        scale = STOCHASTIC_ERROR_RATIO if config.rounding == "stochastic" else 1.0
        return [
            [self.deviation(index, config, draw).div_(scale) for draw in range(self._draw_count)] for index in (0, 1)
        ]

    @cached_property
    def _rounding_draws(self) -> list[list[torch.Tensor]]:
        return self.draws(RoundingConfig("rounding", "stochastic"))

    @cached_property
    def expected_errors(self) -> list[ErrorNorm]:
        """Returns each side's expected rounding error."""
        return [typical_norm(draws) for draws in self._rounding_draws]

    @cached_property
    def expected_joint_error(self) -> ErrorNorm:
        """Returns the expected rounding error of the sides' difference, in which that of shared operators cancels."""
        return typical_norm(side_differences(self._rounding_draws))

    def expected_element_errors(self) -> torch.Tensor:
        """Returns `expected_joint_error` for each element, and no less than the final rounding of both sides."""
        return elementwise_rms(side_differences(self._rounding_draws)).hypot(
            self.spacing(0).hypot(self.spacing(1)) / 12**0.5
        )

    @cached_property
    def ideal_errors(self) -> list[ErrorNorm]:
        """Returns each side's error with every operator correctly rounded.

        This shows errors that don't average out, such as a sum that stalls.
        """
        errors = (self.deviation(index, RoundingConfig("ideal", "nearest")) for index in (0, 1))
        return [norm_of(error.nan_to_num(0.0, 0.0, 0.0)) for error in errors]

    @cached_property
    def expected_float64_gap(self) -> ErrorNorm:
        """Returns how far apart the float64 results may be although the sides do the same mathematics."""
        return reduce(ErrorNorm.plus, map(typical_norm, self.float64_gap_draws), ErrorNorm())

    @cached_property
    def float64_gap_draws(self) -> list[list[torch.Tensor]]:
        """Returns draws of the gap between equal float64 results, in one list for each source of it.

        There are two: constants were rounded when they were made, and float64 rounds too.
        """
        constants = {op for ops in self.ops for op in ops if self.kind(op) is Kind.DATA} - self._too_narrow_constants()
        # Where most weights are casts of the other side's, one that isn't is a different weight.
        cast = sum(
            version.length for op in self.interpreter.ops if op.weight and op.traits.casts for version in op.reads
        )
        weights = {op for op in constants if op.weight}
        if cast > sum(ref.version.length for op in weights for ref in op.outputs if ref.version):
            constants -= weights
        in_float64 = [op for op in self.interpreter.ops if self.interpreter.computes(op) and _is_float64(op)]
        numbers = self._scalar_uncertainties()
        configs = (
            [RoundingConfig("constants", perturbed_constants=constants, perturbed_scalars=numbers)]
            if constants or numbers
            else []
        )
        if in_float64 and all(bits(side.ref.dtype) >= 53 for side in self.sides):
            internal_errors = {
                ref: e
                for op in in_float64
                for ref, e in self.checker.possible_internal_errors(op, torch.float64).items()
            }
            configs.append(RoundingConfig("float64", "stochastic", internal_errors=internal_errors, only_float64=True))
        return [side_differences(self.draws(config)) for config in configs]

    def _too_narrow_constants(self) -> set[Op]:
        """Returns the narrower constants in a check of float64 results. Their rounding must not excuse a gap."""
        typed = (op for side in self.sides for op in side.computed_on() if op.code and not (op.kernel or op.weight))
        return {op for op in typed if self.is_in_float64 and not _is_float64(op) and op not in self._adopted}

    def _scalar_uncertainties(self) -> dict[float, float]:
        """Maps each Python scalar that only one side uses to how far rounding may have moved it.

        A side that works in float64 gets no such allowance: a rounded scalar is a defect there.
        """
        own = [numbers_in(filter(self.interpreter.computes, ops)) for ops in self.ops]
        narrow = (index for index, side in enumerate(self.sides) if bits(side.working_dtype) <= bits(torch.float32))
        return {n: step for index in narrow for n in own[index] - own[1 - index] if (step := scalar_uncertainty(n))}

    def opaque(self, index: int) -> list[Op]:
        """Returns a side's opaque operators."""
        return [op for op in self.ops[index] if self.kind(op) is Kind.OPAQUE]

    def literal_precision(self, index: int) -> tuple[float, int] | None:
        """Returns half a unit of the last digit and the number of digits, if a side consists only of literals."""
        ops = self.ops[index]
        if self.sides[index].ops & set(self.inputs) or any(op.is_arithmetic for op in ops):
            return None
        typed = [literal_precision(ref.real) for op in ops if self.kind(op) is not Kind.COMPUTED for ref in op.outputs]
        return min(filter(None, typed)) if typed and all(typed) else None

    def worst_op_with_status(self, index: int, status: OpStatus) -> tuple[Op, ErrorNorm] | None:
        """Returns the worst of a side's operators with this status, and the error that they all add to it together."""
        ops = [op for op in self.ops[index] if self.checker.check(op).status is status]
        if not ops:
            return None
        worst = self.largest_error_source(index, ops) or ops[0]
        nonfinite = not all(bool(r.isfinite().all()) for op in ops for r in self.checker.check(op).residuals.values())
        return worst, norm_of(
            self.errors[index] if nonfinite else self.deviation(index, RoundingConfig("blame", real_errors=ops))
        )

    def largest_error_source(self, index: int, among: Collection[Op] | None = None) -> Op | None:
        """Finds the operator that adds the most error to a side, by bisection over operators grouped by source line."""
        lines: dict[object, list[Op]] = {}
        for op in self.ops[index] if among is None else among:
            if self.checker.check(op).has_error:
                lines.setdefault((op.name, op.code, op.line), []).append(op)
        groups = list(lines.values())

        def added_by(groups: list[list[Op]]) -> torch.Tensor:
            return self.deviation(index, RoundingConfig("blame", real_errors={op for group in groups for op in group}))

        total = added_by(groups) if len(groups) > 1 else torch.zeros(())
        while len(groups) > 1:  # Small errors add linearly, so one half's error gives the other's.
            left = added_by(groups[: len(groups) // 2])
            halves = (groups[: len(groups) // 2], left), (groups[len(groups) // 2 :], total - left)
            groups, total = max(halves, key=lambda half: norm_of(half[1]).rms)
        return groups[0][0] if groups else None

    def differing_ops(self, index: int) -> list[Op]:
        """Returns a side's operators after the last values that the other side has too, bit for bit.

        The error of the rest is the same on both sides, and so is no part of their difference.
        """
        theirs: dict[object, list[torch.Tensor]] = {}
        for op in self.ops[1 - index]:
            for flat in _stored_results(op):
                theirs.setdefault(_fingerprint(flat), []).append(flat)

        def is_shared(flat: torch.Tensor) -> bool:
            return any(torch.equal(flat.cpu(), other.cpu()) for other in theirs.get(_fingerprint(flat), ()))

        shared = {op for op in self.ops[index] if (made := _stored_results(op)) and all(map(is_shared, made))}
        differing = ancestors([self.sides[index].ref.version], shared) - shared
        return [op for op in self.ops[index] if op in differing]

    def spacing(self, index: int) -> torch.Tensor:
        """Returns one ulp of a side's own dtype, at each element."""
        dtype = self.sides[index].ref.dtype
        return ulp(self.real[index].to(torch.complex128), dtype if self.sides[index].ref.inexact else torch.float64)

    def result_rms(self, index: int) -> float:
        """Returns the RMS of a side's float64 result."""
        return norm_of(self.measured_part(self.float64_results[index])).rms


def _stored_results(op: Op) -> list[torch.Tensor]:
    return [version.stored for version in op.output_versions if version.stored is not None and not version.patches]


def _fingerprint(flat: torch.Tensor) -> object:
    return flat.dtype, len(flat), *flat[:: len(flat) // 8 + 1].tolist()


def _is_float64(op: Op) -> bool:
    return any(ref.inexact and bits(ref.dtype) == 53 for ref in op.outputs)
