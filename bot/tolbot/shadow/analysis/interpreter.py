"""Replays the operators behind some tensors: exactly, or with the rounding of the precision in use."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch

from tolbot.numerics.thresholds import MOST_IN_A_CONSTANT
from tolbot.shadow.analysis import trace_evaluators
from tolbot.shadow.analysis.execute import Buffers, Tweak, execute, real_value
from tolbot.shadow.analysis.op_check import OpChecker, is_a_large_cast
from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO, StochasticRounder
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, in_order
from tolbot.shadow.tape.tf32 import WORST_TRUNCATION, Truncation
from tolbot.shadow.tape.trace import Inside, as_declared, exactly
from tolbot.tensors.dtypes import bits, held_in, looks_rounded, to_nearest, ulp, widened


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class RoundingConfig:
    # Seeds its noise, with the number of the draw. No lane disturbs another.
    name: str
    rounding: Literal["none", "nearest", "chance"] = "none"
    # Masks, indices and floors are the real ones, so that the result is a smooth function of the errors.
    frozen: bool = True
    # These operators round at this precision in place of their own.
    recast: Mapping[Op, torch.dtype] = field(default_factory=dict)
    # What each kernel may add inside, in place of what vetting allowed it.
    slack: Mapping[Ref, torch.Tensor] = field(default_factory=dict)
    # These operators cut their multiplicands short in this way.
    truncations: Mapping[Op, Truncation] = field(default_factory=dict)
    # These operators add the error that they really made.
    real_errors: Collection[Op] = ()
    # These constants move by up to half an ulp, since they may have been rounded when they were made.
    loose_constants: Collection[Op] = ()
    # Only float64 operators round: the twin has no spare digits for those.
    only_float64: bool = False
    # Operators run through PyTorch's own float32 kernels.
    in_float32: bool = False
    # Every operator's inputs move by up to this share, which shows how large the terms behind each element are.
    perturbation: float = 0.0
    # These Python scalars move up or down by this much, since they may have been rounded.
    loose_numbers: Mapping[float, float] = field(default_factory=dict)
    # Each step is exact, and rounded once to the dtype that this gives it. See `insides.by_plan` for `rereads`.
    plan: trace_evaluators.Plan | None = None
    rereads: bool = False


class Interpreter:
    """The operators behind `targets`. Those in `inputs` are data: their results are taken as they really were."""

    def __init__(self, targets: Sequence[Ref], inputs: Collection[Op], vetter: OpChecker, deadline: float) -> None:
        self.targets = targets
        self.inputs = inputs
        self.checker = vetter
        self.ops = in_order(ancestors((ref.version for ref in targets), stop=inputs))
        # The first operator whose decision differed from the real one in a lane that was not frozen.
        self.flipped: list[Op] = []
        self._deadline = deadline

    @cached_property
    def _freed(self) -> dict[Op, list[Version]]:
        """What no later operator reads."""
        last_use = {version: op for op in self._schedule for version in op.reads}
        kept = {ref.version for ref in self.targets}
        touched = ((op, {*op.reads, *op.made}) for op in self._schedule)
        return {op: [v for v in versions if v not in kept and last_use.get(v, op) is op] for op, versions in touched}

    @cached_property
    def _schedule(self) -> list[Op]:
        """What only moves data, as a cast of a weight does, waits until its result is needed."""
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
    def peak(self) -> int:
        """How many elements a run holds at most."""
        alive: set[Version] = set()
        now = most = 0
        for op in self._schedule:
            made = set(op.made)
            fresh = made.union(op.reads) - alive
            alive |= fresh
            now += sum(version.length for version in fresh)
            # Rounding a result takes two more copies of it.
            most = max(most, now + (0 if is_a_large_cast(op) else 2 * sum(version.length for version in made)))
            alive.difference_update(self._freed[op])
            now -= sum(version.length for version in self._freed[op])
        return most

    def computes(self, op: Op) -> bool:
        return op.kind is Kind.COMPUTED and op not in self.inputs and self.checker.check(op).runs

    def run(
        self, lane: RoundingConfig, draw: int = 0, watch: Callable[[Op, Buffers], None] | None = None
    ) -> list[torch.Tensor]:
        signs = {
            number: StochasticRounder(lane.name, draw, number).uniform(torch.empty(1)).sign()
            for number in lane.loose_numbers
        }
        numbers = {number: number + step * float(signs[number]) for number, step in lane.loose_numbers.items()}
        values: Buffers = {}

        def value_of(version: Version) -> torch.Tensor:
            """Data is widened when it is first read."""
            if version not in values:
                values[version] = _data(version, lane, StochasticRounder(lane.name, draw, version.op.index))
                if watch:
                    watch(version.op, {version: values[version]})
            return values[version]

        for op in self._schedule:
            if time.monotonic() > self._deadline:
                raise OutOfTimeError
            dice = StochasticRounder(lane.name, draw, op.index)
            made = self._cast_data(op, lane, value_of) or self._results(op, lane, dice, value_of, numbers)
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

    def _cast_data(self, op: Op, lane: RoundingConfig, value_of: Callable[[Version], torch.Tensor]) -> Buffers | None:
        """A large cast of data rounds as it really did, or not at all. Drawing that anew would cost the most."""
        if not self._only_casts_data(op) or op in lane.recast or lane.perturbation:
            return None
        source, own = op.reads[0], op.outputs[0].dtype
        rounds = op in lane.real_errors or (lane.rounding != "none" and not lane.only_float64)
        dtype = lane.plan(op, own) if lane.plan else own if rounds else torch.float64
        if bits(dtype) >= bits(source.dtype):
            return dict.fromkeys(op.made, value_of(source))
        return _as_it_was(op) if dtype == own else None

    def _results(
        self,
        op: Op,
        lane: RoundingConfig,
        dice: StochasticRounder,
        value_of: Callable[[Version], torch.Tensor],
        numbers: Mapping[float, float],
    ) -> Buffers:
        decisions = [ref for ref in op.outputs if op.traits.steps or not ref.inexact]
        if lane.frozen and len(decisions) == len(op.outputs):
            return _as_it_was(op)
        # Only a patched version is sure to have a buffer of its own.
        spent = [v for v in self._freed[op] if v.patches and v.op is not op and op.reads.count(v) == 1]
        made = execute(op, value_of, _tweak(op, lane, dice), _inside(lane, numbers), numbers, spent)
        if not lane.frozen:
            differs = any(
                ref.version and not torch.equal(ref.view(made[ref.version]), widened(ref.real)) for ref in decisions
            )
            if differs or decides_inside(op):
                self.flipped.append(op)
            return made
        for ref in op.outputs:
            if ref.version and ref.version.patches:
                self._with_errors_in_part(op, ref, made[ref.version], lane, dice, ref in decisions)
            elif ref.version and ref in decisions:
                made[ref.version] = real_value(ref.version)
            elif ref.version:
                made[ref.version] = self._with_errors(op, ref, made[ref.version], lane, dice)
        return made

    def _with_errors_in_part(
        self, op: Op, ref: Ref, flat: torch.Tensor, lane: RoundingConfig, dice: StochasticRounder, decided: bool
    ) -> None:
        view = ref.view(flat)
        if decided:
            view.copy_(widened(ref.real))
        else:
            self._add_errors(op, ref, view, lane, dice)
            parts = torch.view_as_real(view.resolve_conj()) if view.is_complex() else view
            rounded = _as_the_lane_rounds(op, ref, parts.reshape(-1), lane, dice).view(parts.shape)
            view.copy_(torch.view_as_complex(rounded) if view.is_complex() else rounded)

    def _with_errors(
        self, op: Op, ref: Ref, flat: torch.Tensor, lane: RoundingConfig, dice: StochasticRounder
    ) -> torch.Tensor:
        self._add_errors(op, ref, ref.view(flat), lane, dice)
        return _as_the_lane_rounds(op, ref, flat, lane, dice)

    def _add_errors(self, op: Op, ref: Ref, view: torch.Tensor, lane: RoundingConfig, dice: StochasticRounder) -> None:
        vetting = self.checker.check(op)
        if op.traits.modulus is not None:
            _unwrap(op, ref, view)
        if op in lane.real_errors and ref in vetting.residuals:
            view.add_(vetting.residuals[ref].nan_to_num(0.0, 0.0, 0.0))
        elif op in lane.real_errors and vetting.plain_cast:
            view.add_(widened(ref.real) - widened(op.inputs[-1].real))
        slack = lane.slack.get(ref, None if op in lane.recast else vetting.slack.get(ref))
        if lane.rounding == "chance" and slack is not None and not (lane.only_float64 and bits(ref.dtype) < 53):
            view.add_(slack * dice.uniform(view), alpha=math.sqrt(3) * STOCHASTIC_ERROR_RATIO)


def _as_the_lane_rounds(
    op: Op, ref: Ref, flat: torch.Tensor, lane: RoundingConfig, dice: StochasticRounder
) -> torch.Tensor:
    assert ref.version
    if lane.plan and not op.trace:
        return trace_evaluators.planned(flat, ref.version.dtype, lane.plan(op, ref.version.dtype))
    if lane.rounding == "none" or (lane.only_float64 and bits(ref.dtype) < 53):
        return flat
    if bits(lane.recast.get(op, ref.dtype)) >= 53 and not op.is_arithmetic:
        return flat
    return _rounded(flat, ref.version, lane, dice, lane.recast.get(op))


def _data(version: Version, lane: RoundingConfig, dice: StochasticRounder) -> torch.Tensor:
    op, flat = version.op, real_value(version)
    if flat.is_floating_point() and op in lane.recast:
        return _rounded(flat, version, lane, dice, lane.recast[op])
    if flat.is_floating_point() and op in lane.loose_constants and any(map(looks_rounded, version.real.split(1 << 16))):

        def move(piece: torch.Tensor) -> None:
            # The errors of many values average out. That of a lone factor doesn't, so it gets the worst case.
            chance = dice.uniform(piece)
            piece.addcmul_(
                ulp(piece, version.dtype), chance if len(flat) > MOST_IN_A_CONSTANT else chance.sign(), value=0.5
            )

        dice.in_pieces(flat, move)
    return flat


def _rounded(
    flat: torch.Tensor, version: Version, lane: RoundingConfig, dice: StochasticRounder, recast: torch.dtype | None
) -> torch.Tensor:
    dtype = version.dtype
    if lane.rounding == "nearest":
        return held_in(flat, dtype) if recast is None else to_nearest(flat, bits(recast))
    if lane.rounding == "chance":
        return dice.round(flat, bits(recast)) if recast else dice.round_to(flat, dtype)
    return flat


def _as_it_was(op: Op) -> Buffers:
    return {version: real_value(version) for version in op.made}


def decides_inside(op: Op) -> bool:
    return bool(op.traits.gate or op.traits.modulus is not None or (op.trace and op.trace.decides))


def _inside(lane: RoundingConfig, numbers: Mapping[float, float]) -> Inside:
    """Rounding by chance is added afterwards, as the slack that vetting found."""
    if lane.plan:
        return Inside(trace_evaluators.by_plan(lane.plan, lane.rereads))
    if numbers:
        return Inside(trace_evaluators.with_numbers(numbers))
    return Inside(as_declared if lane.rounding == "nearest" else exactly, lane.frozen)


def _tweak(op: Op, lane: RoundingConfig, dice: StochasticRounder) -> Tweak | None:
    if lane.perturbation:
        return lambda _, tensor: dice.perturb(tensor, lane.perturbation)
    if op in lane.truncations or (op.tf32 and lane.rounding == "nearest"):
        return lane.truncations.get(op, WORST_TRUNCATION)
    if lane.in_float32:
        return lambda _, tensor: tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    if lane.frozen and (gate := op.traits.gate):
        return lambda name, tensor: widened(op.arguments[gate].real) if name == gate else tensor
    if lane.plan and lane.rereads and op.outputs and op.is_arithmetic and not op.trace:
        own, held = op.outputs[0].dtype, {k: v.dtype for k, v in op.arguments.items() if isinstance(v, Ref)}
        if op.outputs[0].inexact and lane.plan(op, own) == own:
            return lambda name, tensor: trace_evaluators.reread(tensor, held.get(name), own)
    return None


def _unwrap(op: Op, ref: Ref, view: torch.Tensor) -> None:
    """Puts a remainder on the side of the wrap where the real one is."""
    modulus = op.arguments.get(op.traits.modulus or "", 1.0)
    modulus = widened(modulus.real) if isinstance(modulus, Ref) else modulus
    view.sub_((((view - widened(ref.real)) / modulus).round() * modulus).nan_to_num(0.0, 0.0, 0.0))
