"""Replays the operators behind some tensors: exactly, or with the rounding of the precision in use."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from tolbot.shadow.replay import insides
from tolbot.shadow.replay.dice import BY_CHANCE, Dice
from tolbot.shadow.replay.execute import Buffers, Tweak, as_tf32, execute, real_value
from tolbot.shadow.replay.vetting import Vetter
from tolbot.shadow.tape.kernels.trace import Inside, as_declared, exactly
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors, in_order
from tolbot.tensors.dtypes import bits, held_in, looks_rounded, to_nearest, ulp, widened


class OutOfTimeError(Exception):
    pass


@dataclass(frozen=True)
class Lane:
    # Seeds its noise, with the number of the draw. No lane disturbs another.
    name: str
    rounding: Literal["none", "nearest", "chance"] = "none"
    # Masks, indices and floors are the real ones, so that the result is a smooth function of the errors.
    frozen: bool = True
    # These operators round at this precision in place of their own.
    recast: Mapping[Op, torch.dtype] = field(default_factory=dict)
    # What each kernel may add inside, in place of what vetting allowed it.
    slack: Mapping[Ref, torch.Tensor] = field(default_factory=dict)
    # These operators add the error that they really made.
    real_errors: Collection[Op] = ()
    # These constants move by up to half an ulp, since they may have been rounded when they were made.
    loose_constants: Collection[Op] = ()
    # Only float64 operators round: the twin has no spare digits for those.
    only_float64: bool = False
    # Operators run through PyTorch's own float32 kernels.
    in_float32: bool = False
    # Every operator's inputs move by up to this share, which shows how large the terms behind each element are.
    shake: float = 0.0
    # These Python scalars move up or down by this much, since they may have been rounded.
    loose_numbers: Mapping[float, float] = field(default_factory=dict)
    # Each step is exact, and rounded once to the dtype that this gives it. See `insides.by_plan` for `rereads`.
    plan: insides.Plan | None = None
    rereads: bool = False


class Program:
    """The operators behind `targets`. Those in `inputs` are data: their results are taken as they really were."""

    def __init__(self, targets: Sequence[Ref], inputs: Collection[Op], vetter: Vetter, deadline: float) -> None:
        self.targets = targets
        self.inputs = inputs
        self.vetter = vetter
        self.ops = in_order(ancestors((ref.version for ref in targets), stop=inputs))
        # The first operator whose decision differed from the real one in a lane that was not frozen.
        self.flipped: list[Op] = []
        self._deadline = deadline
        self._last_use = {version: op for op in self.ops if self.computes(op) for version in op.reads}
        for ref in targets:
            self._last_use.pop(ref.version, None)  # type: ignore[arg-type]

    def computes(self, op: Op) -> bool:
        return op.kind is Kind.COMPUTED and op not in self.inputs and self.vetter.vet(op).runs

    def run(self, lane: Lane, draw: int = 0, watch: Callable[[Op, Buffers], None] | None = None) -> list[torch.Tensor]:
        values: Buffers = {}
        signs = {number: Dice(lane.name, draw, number).uniform(torch.empty(1)).sign() for number in lane.loose_numbers}
        numbers = {number: number + step * float(signs[number]) for number, step in lane.loose_numbers.items()}
        for op in self.ops:
            if time.monotonic() > self._deadline:
                raise OutOfTimeError
            dice = Dice(lane.name, draw, op.index)
            made = (
                self._results(op, lane, dice, values.__getitem__, numbers)
                if self.computes(op)
                else _data(op, lane, dice)
            )
            values |= made
            if watch:
                watch(op, made)
            for version in op.reads:
                if self._last_use.get(version) is op:
                    values.pop(version, None)
        return [ref.view(values[ref.version]) for ref in self.targets if ref.version]

    def _results(
        self,
        op: Op,
        lane: Lane,
        dice: Dice,
        value_of: Callable[[Version], torch.Tensor],
        numbers: Mapping[float, float],
    ) -> Buffers:
        decisions = [ref for ref in op.outputs if op.traits.steps or not ref.inexact]
        if lane.frozen and len(decisions) == len(op.outputs):
            return _as_it_was(op)
        made = execute(op, value_of, _tweak(op, lane, dice), _inside(lane, numbers), numbers)
        if not lane.frozen:
            differs = any(
                ref.version and not torch.equal(ref.view(made[ref.version]), widened(ref.real)) for ref in decisions
            )
            if differs or decides_inside(op):
                self.flipped.append(op)
            return made
        for ref in op.outputs:
            if ref.version and ref in decisions:
                made[ref.version] = real_value(ref.version)
            elif ref.version:
                made[ref.version] = self._with_errors(op, ref, made[ref.version], lane, dice)
        return made

    def _with_errors(self, op: Op, ref: Ref, flat: torch.Tensor, lane: Lane, dice: Dice) -> torch.Tensor:
        assert ref.version
        vetting = self.vetter.vet(op)
        if op.traits.modulus is not None:
            _unwrap(op, ref, flat)
        if op in lane.real_errors and ref in vetting.residuals:
            ref.view(flat).add_(vetting.residuals[ref].nan_to_num(0.0, 0.0, 0.0))
        if lane.plan and not op.trace:
            own = ref.version.real.dtype
            return insides.planned(flat, own, lane.plan(op, own))
        if lane.rounding == "none" or (lane.only_float64 and bits(ref.dtype) < 53):
            return flat
        slack = lane.slack.get(ref, None if op in lane.recast else vetting.slack.get(ref))
        if lane.rounding == "chance" and slack is not None:
            view = ref.view(flat)
            view.add_(slack * dice.uniform(view), alpha=math.sqrt(3) * BY_CHANCE)
        if bits(lane.recast.get(op, ref.dtype)) >= 53 and not op.is_arithmetic:
            return flat
        return _rounded(flat, ref.version, lane, dice, lane.recast.get(op))


def _data(op: Op, lane: Lane, dice: Dice) -> Buffers:
    made = _as_it_was(op)
    for version, flat in made.items():
        if flat.is_floating_point() and op in lane.recast:
            made[version] = _rounded(flat, version, lane, dice, lane.recast[op])
        elif flat.is_floating_point() and op in lane.loose_constants and looks_rounded(version.real):
            # The errors of many values average out. That of a lone factor doesn't, so it gets the worst case.
            chance = dice.uniform(flat)
            step = ulp(flat, version.real.dtype) / 2 * (chance if len(flat) > 16 else chance.sign())
            made[version] = flat + step
    return made


def _rounded(flat: torch.Tensor, version: Version, lane: Lane, dice: Dice, recast: torch.dtype | None) -> torch.Tensor:
    dtype = version.real.dtype
    if lane.rounding == "nearest":
        return held_in(flat, dtype) if recast is None else to_nearest(flat, bits(recast))
    if lane.rounding == "chance":
        return dice.round(flat, bits(recast)) if recast else dice.round_to(flat, dtype)
    return flat


def _as_it_was(op: Op) -> Buffers:
    return {ref.version: real_value(ref.version) for ref in op.outputs if ref.version}


def decides_inside(op: Op) -> bool:
    return bool(op.traits.gate or op.traits.modulus is not None or (op.trace and op.trace.decides))


def _inside(lane: Lane, numbers: Mapping[float, float]) -> Inside:
    """Rounding by chance is added afterwards, as the slack that vetting found."""
    if lane.plan:
        return Inside(insides.by_plan(lane.plan, lane.rereads))
    if numbers:
        return Inside(insides.with_numbers(numbers))
    return Inside(as_declared if lane.rounding == "nearest" else exactly, lane.frozen)


def _tweak(op: Op, lane: Lane, dice: Dice) -> Tweak | None:
    if lane.shake:
        return lambda _, tensor: dice.shake(tensor, lane.shake)
    if op.tf32 and lane.rounding == "nearest":
        return as_tf32(op)
    if lane.in_float32:
        return lambda _, tensor: tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    if lane.frozen and (gate := op.traits.gate):
        return lambda name, tensor: widened(op.arguments[gate].real) if name == gate else tensor
    if lane.plan and lane.rereads and op.outputs and op.is_arithmetic and not op.trace:
        own, held = op.outputs[0].dtype, {k: v.dtype for k, v in op.arguments.items() if isinstance(v, Ref)}
        if op.outputs[0].inexact and lane.plan(op, own) == own:
            return lambda name, tensor: insides.reread(tensor, held.get(name), own)
    return None


def _unwrap(op: Op, ref: Ref, flat: torch.Tensor) -> None:
    """Puts a remainder on the side of the wrap where the real one is."""
    modulus = op.arguments.get(op.traits.modulus or "", 1.0)
    modulus = widened(modulus.real) if isinstance(modulus, Ref) else modulus
    view = ref.view(flat)
    view.sub_((((view - widened(ref.real)) / modulus).round() * modulus).nan_to_num(0.0, 0.0, 0.0))
