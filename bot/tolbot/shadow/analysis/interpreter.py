"""Re-executes the taped operators behind some tensors, in plain float64 or with the rounding of the dtypes in use."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from tolbot.numerics.thresholds import MAX_CONSTANT_ELEMENTS
from tolbot.shadow.analysis import trace_evaluators
from tolbot.shadow.analysis.execute import Buffers, InputTransform, Intercept, execute, real_value
from tolbot.shadow.analysis.op_check import OpChecker, is_a_large_cast
from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO, StochasticRounder
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, in_order
from tolbot.shadow.tape.tf32 import WORST_TRUNCATION, Truncation
from tolbot.shadow.tape.trace import Node, TraceOptions, evaluate_as_declared, evaluate_exactly
from tolbot.tensors.dtypes import bits, looks_rounded, round_to_bits, round_to_dtype, ulp, widened


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class RoundingConfig:
    """How one run of the interpreter rounds and perturbs values. The default is plain float64."""

    # Seeds the noise, together with the draw's number, so that one config never disturbs another.
    name: str
    rounding: Literal["none", "nearest", "stochastic"] = "none"
    # Masks, indices and floors keep their real values, so that the result is a smooth function of the errors.
    frozen: bool = True
    # These operators round to this dtype instead of their own.
    recast: Mapping[Op, torch.dtype] = field(default_factory=dict)
    # The standard deviation of the error that each kernel may add internally, overriding the op check's.
    internal_errors: Mapping[Ref, torch.Tensor] = field(default_factory=dict)
    # These operators truncate their multiplicands in this way, as TF32 does.
    truncations: Mapping[Op, Truncation] = field(default_factory=dict)
    # These operators add the error that they really made.
    real_errors: Collection[Op] = ()
    # These constants move by up to half an ulp, since they may have been rounded when they were made.
    perturbed_constants: Collection[Op] = ()
    # Only float64 operators round, since the float64 run has no spare digits for those.
    only_float64: bool = False
    # Operators run through PyTorch's own float32 kernels.
    in_float32: bool = False
    # Every operator's inputs move by up to this share, which shows how large the terms behind each element are.
    perturbation: float = 0.0
    # These Python scalars move up or down by this much, since they may have been rounded.
    perturbed_scalars: Mapping[float, float] = field(default_factory=dict)
    # Each step is computed exactly, then rounded once to the dtype that this function gives it. For `narrow_inputs`,
    # see `trace_evaluators.by_plan`.
    plan: trace_evaluators.DtypePlan | None = None
    narrow_inputs: bool = False
    # Outside traced kernels, the plan rounds stochastically.
    stochastic_plan: bool = False
    # Called with each step inside a traced kernel, and its value.
    watch_nodes: Callable[[Node, Any], None] | None = None
    intercept: Intercept | None = None
    # Results of an earlier run, which inputs have in place of their real ones.
    given: Mapping[Version, torch.Tensor] = field(default_factory=dict)


class Interpreter:
    """Runs the operators behind `targets`. Those in `inputs` are data: their real results are used as they are."""

    def __init__(self, targets: Sequence[Ref], inputs: Collection[Op], checker: OpChecker, deadline: float) -> None:
        self.targets = targets
        self.inputs = inputs
        self.checker = checker
        self.ops = in_order(ancestors((ref.version for ref in targets), stop=inputs))
        # Operators whose decisions differed, or may have differed, from the real ones in runs that were not frozen.
        self.flipped: list[Op] = []
        self._deadline = deadline

    @cached_property
    def _freed(self) -> dict[Op, list[Version]]:
        """Maps each operator to the versions that can be freed after it, since no later operator reads them."""
        last_use = {version: op for op in self._schedule for version in op.reads}
        kept = {ref.version for ref in self.targets}
        touched = ((op, {*op.reads, *op.output_versions}) for op in self._schedule)
        return {op: [v for v in versions if v not in kept and last_use.get(v, op) is op] for op, versions in touched}

    @cached_property
    def _schedule(self) -> list[Op]:
        """Orders the operators. One that only moves data, such as a weight's cast, waits until its result is needed."""
        schedule: list[Op] = []
        waiting: set[Op] = set()
        for op in filter(self.computes, self.ops):
            if op.traits.moves and all(v.op in waiting or not self.computes(v.op) for v in op.reads):
                waiting.add(op)
                continue
            due, pending = list[Op](), [op]
            while pending:
                needed = waiting.intersection(version.op for version in pending.pop().reads)
                waiting -= needed
                due += needed
                pending += needed
            schedule += [*in_order(due), op]
        return schedule + in_order(waiting)

    @cached_property
    def peak_elements(self) -> int:
        """Returns the most elements that a run holds in memory at once."""
        alive: set[Version] = set()
        now = most = 0
        for op in self._schedule:
            made = set(op.output_versions)
            fresh = made.union(op.reads) - alive
            alive |= fresh
            now += sum(version.length for version in fresh)
            # Rounding a result takes two more copies of it.
            most = max(most, now + (0 if is_a_large_cast(op) else 2 * sum(version.length for version in made)))
            alive.difference_update(self._freed[op])
            now -= sum(version.length for version in self._freed[op])
        return most

    def computes(self, op: Op) -> bool:
        """Returns whether the operator is re-executed, rather than having its real result taken as data."""
        return op.kind is Kind.COMPUTED and op not in self.inputs and self.checker.check(op).runs

    def run(
        self, config: RoundingConfig, draw: int = 0, watch: Callable[[Op, Buffers], None] | None = None
    ) -> list[torch.Tensor]:
        """Returns the targets' values for one draw. `watch` is called with each operator and the buffers it made."""
        signs = {
            number: StochasticRounder(config.name, draw, number).uniform(torch.empty(1)).sign()
            for number in config.perturbed_scalars
        }
        numbers = {number: number + step * float(signs[number]) for number, step in config.perturbed_scalars.items()}
        values: Buffers = {}

        def value_of(version: Version) -> torch.Tensor:
            """Returns a version's contents. Data is upcast to float64 when it is first read."""
            if version not in values:
                values[version] = _data(version, config, StochasticRounder(config.name, draw, version.op.index))
                if watch:
                    watch(version.op, {version: values[version]})
            return values[version]

        for op in self._schedule:
            if time.monotonic() > self._deadline:
                raise OutOfTimeError
            rounder = StochasticRounder(config.name, draw, op.index)
            made = self._cast_data(op, config, value_of) or self._results(op, config, rounder, value_of, numbers)
            values |= made
            if watch:
                watch(op, made)
            del made
            for version in self._freed[op]:
                values.pop(version, None)
        return [ref.view(value_of(ref.version)) for ref in self.targets if ref.version]

    def _only_casts_data(self, op: Op) -> bool:
        while self.computes(op) and self.checker.check(op).plain_cast:
            op = op.reads[0].op
        return not self.computes(op)

    def _cast_data(self, op: Op, config: RoundingConfig, value_of: Callable[[Version], torch.Tensor]) -> Buffers | None:
        """Shortcuts a large cast of data, or returns None if the operator has to run.

        Such a cast rounds as it really did, or not at all. Drawing its rounding anew would be the costliest part of a
        run.
        """
        if not self._only_casts_data(op) or op in config.recast or config.perturbation:
            return None
        source, own = op.reads[0], op.outputs[0].dtype
        rounds = op in config.real_errors or (config.rounding != "none" and not config.only_float64)
        dtype = config.plan(op, own) if config.plan else own if rounds else torch.float64
        if bits(dtype) >= bits(source.dtype):
            return dict.fromkeys(op.output_versions, value_of(source))
        return _real_results(op) if dtype == own else None

    def _results(
        self,
        op: Op,
        config: RoundingConfig,
        rounder: StochasticRounder,
        value_of: Callable[[Version], torch.Tensor],
        numbers: Mapping[float, float],
    ) -> Buffers:
        """Executes one operator, and applies the config's errors and rounding to its outputs."""
        decisions = [ref for ref in op.outputs if op.traits.discrete or not ref.inexact]
        if config.frozen and len(decisions) == len(op.outputs):
            return _real_results(op)
        # Only a patched version is sure to have a buffer of its own.
        reusable = [v for v in self._freed[op] if v.patches and v.op is not op and op.reads.count(v) == 1]
        transform, inside = _input_transform(op, config, rounder), _trace_mode(config, numbers)
        made = execute(op, value_of, transform, inside, numbers, reusable, config.intercept)
        if not config.frozen:
            differs = any(
                ref.version and not torch.equal(ref.view(made[ref.version]), widened(ref.real)) for ref in decisions
            )
            if differs or decides_inside(op):
                self.flipped.append(op)
            return made
        for ref in op.outputs:
            if ref.version and ref.version.patches:
                self._apply_errors_to_patch(op, ref, made[ref.version], config, rounder, ref in decisions)
            elif ref.version and ref in decisions:
                made[ref.version] = real_value(ref.version)
            elif ref.version:
                made[ref.version] = self._with_errors(op, ref, made[ref.version], config, rounder)
        return made

    def _apply_errors_to_patch(
        self,
        op: Op,
        ref: Ref,
        flat: torch.Tensor,
        config: RoundingConfig,
        rounder: StochasticRounder,
        is_decision: bool,
    ) -> None:
        """Adds errors and rounds in place, for an operator that wrote only a small part of a storage."""
        view = ref.view(flat)
        if is_decision:
            view.copy_(widened(ref.real))
        else:
            self._add_errors(op, ref, view, config, rounder)
            parts = torch.view_as_real(view.resolve_conj()) if view.is_complex() else view
            rounded = _round_output(op, ref, parts.reshape(-1), config, rounder).view(parts.shape)
            view.copy_(torch.view_as_complex(rounded) if view.is_complex() else rounded)

    def _with_errors(
        self, op: Op, ref: Ref, flat: torch.Tensor, config: RoundingConfig, rounder: StochasticRounder
    ) -> torch.Tensor:
        self._add_errors(op, ref, ref.view(flat), config, rounder)
        return _round_output(op, ref, flat, config, rounder)

    def _add_errors(
        self, op: Op, ref: Ref, view: torch.Tensor, config: RoundingConfig, rounder: StochasticRounder
    ) -> None:
        """Adds, in place, the operator's real error or a draw of its internal error, as the config asks."""
        op_check = self.checker.check(op)
        if op.traits.modulus is not None:
            _unwrap(op, ref, view)
        if op in config.real_errors and ref in op_check.residuals:
            view.add_(op_check.residuals[ref].nan_to_num(0.0, 0.0, 0.0))
        elif op in config.real_errors and op_check.plain_cast:
            view.add_(widened(ref.real) - widened(op.inputs[-1].real))
        internal_error = config.internal_errors.get(
            ref, None if op in config.recast else op_check.internal_errors.get(ref)
        )
        if (
            config.rounding == "stochastic"
            and internal_error is not None
            and not (config.only_float64 and bits(ref.dtype) < 53)
        ):
            view.add_(internal_error * rounder.uniform(view), alpha=math.sqrt(3) * STOCHASTIC_ERROR_RATIO)


def _round_output(
    op: Op, ref: Ref, flat: torch.Tensor, config: RoundingConfig, rounder: StochasticRounder
) -> torch.Tensor:
    assert ref.version
    if config.plan and not op.trace:
        dtype = config.plan(op, ref.version.dtype)
        if config.stochastic_plan and bits(dtype) < bits(torch.float64):
            return rounder.round(flat, bits(dtype))
        return trace_evaluators.round_to_planned(flat, ref.version.dtype, dtype)
    if config.rounding == "none" or (config.only_float64 and bits(ref.dtype) < 53):
        return flat
    if bits(config.recast.get(op, ref.dtype)) >= 53 and not op.is_arithmetic:
        return flat
    return _rounded(flat, ref.version, config, rounder, config.recast.get(op))


def _data(version: Version, config: RoundingConfig, rounder: StochasticRounder) -> torch.Tensor:
    """Returns real data in float64, rounded or perturbed if the config asks for that."""
    if version in config.given:
        return config.given[version]
    op, flat = version.op, real_value(version)
    if flat.is_floating_point() and op in config.recast:
        return _rounded(flat, version, config, rounder, config.recast[op])
    if (
        flat.is_floating_point()
        and op in config.perturbed_constants
        and any(map(looks_rounded, version.real.split(1 << 16)))
    ):

        def move(piece: torch.Tensor) -> None:
            # The errors of many values average out. A lone factor's error doesn't, so it gets the worst case.
            noise = rounder.uniform(piece)
            piece.addcmul_(
                ulp(piece, version.dtype), noise if len(flat) > MAX_CONSTANT_ELEMENTS else noise.sign(), value=0.5
            )

        rounder.in_pieces(flat, move)
    return flat


def _rounded(
    flat: torch.Tensor, version: Version, config: RoundingConfig, rounder: StochasticRounder, recast: torch.dtype | None
) -> torch.Tensor:
    dtype = version.dtype
    if config.rounding == "nearest":
        return round_to_dtype(flat, dtype) if recast is None else round_to_bits(flat, bits(recast))
    if config.rounding == "stochastic":
        return rounder.round(flat, bits(recast)) if recast else rounder.round_to(flat, dtype)
    return flat


def _real_results(op: Op) -> Buffers:
    return {version: real_value(version) for version in op.output_versions}


def decides_inside(op: Op) -> bool:
    """Returns whether the operator makes a discrete choice internally: a gate, a wrap-around, or a traced decision."""
    return bool(op.traits.gate or op.traits.modulus is not None or (op.trace and op.trace.has_decisions))


def _trace_mode(config: RoundingConfig, numbers: Mapping[float, float]) -> TraceOptions:
    """Returns how to run the steps of a traced kernel.

    Stochastic rounding is not done here. It is added afterwards, as the internal error that the op check found.
    """
    if config.plan:
        return TraceOptions(trace_evaluators.by_plan(config.plan, config.narrow_inputs))
    if numbers:
        return TraceOptions(trace_evaluators.with_numbers(numbers))
    evaluate = evaluate_as_declared if config.rounding == "nearest" else evaluate_exactly
    return TraceOptions(evaluate, config.frozen, config.watch_nodes)


def _input_transform(op: Op, config: RoundingConfig, rounder: StochasticRounder) -> InputTransform | None:
    """Returns the transform that the config applies to this operator's inputs, if any."""
    if config.perturbation:
        return lambda _, tensor: rounder.perturb(tensor, config.perturbation)
    if op in config.truncations or (op.tf32 and config.rounding == "nearest"):
        return config.truncations.get(op, WORST_TRUNCATION)
    if config.in_float32:
        return lambda _, tensor: tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    if config.frozen and (gate := op.traits.gate):
        return lambda name, tensor: widened(op.arguments[gate].real) if name == gate else tensor
    if config.plan and config.narrow_inputs and op.outputs and op.is_arithmetic and not op.trace:
        own, held = op.outputs[0].dtype, {k: v.dtype for k, v in op.arguments.items() if isinstance(v, Ref)}
        if op.outputs[0].inexact and config.plan(op, own) == own:
            return lambda name, tensor: trace_evaluators.narrow_input(tensor, held.get(name), own)
    return None


def _unwrap(op: Op, ref: Ref, view: torch.Tensor) -> None:
    """Shifts a remainder by whole moduli, in place, so that it wraps the same way as the real one."""
    modulus = op.arguments.get(op.traits.modulus or "", 1.0)
    modulus = widened(modulus.real) if isinstance(modulus, Ref) else modulus
    view.sub_((((view - widened(ref.real)) / modulus).round() * modulus).nan_to_num(0.0, 0.0, 0.0))
