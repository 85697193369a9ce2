"""Tells what kind of function each step of a side is, by trying it on multiples of made-up operands.

So `x * x`, `x ** 2` and `tl.dot` are all products, and `exp2(x)` is an exponential, whatever their names.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from tolbot.shadow.analysis.dataflow import Dataflow, OpRole
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.execute import execute, real_value
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.trace import Node, TraceOptions, evaluate_as_declared, evaluate_exactly

# Makes up an operand of a given shape.
_Operands = Callable[[Sequence[int]], torch.Tensor]


class Form(Enum):
    LINEAR = auto()
    # Linear, with a constant term of 1 or -1.
    PLUS_ONE = auto()
    PRODUCT = auto()
    EXPONENTIAL = auto()
    LOGARITHM = auto()
    QUOTIENT = auto()
    OTHER = auto()


class Magnitudes(NamedTuple):
    """The sizes of a value's elements, other than zeros, which may be padding."""

    least: float = 0.0
    median: float = 0.0
    greatest: float = 0.0


@dataclass
class Step:
    """A step that rounds."""

    apply: Callable[[_Operands], torch.Tensor]
    # How many of its operands are not constants, and whether one has more elements than the result.
    variables: int
    reduces: bool
    # For an addition, a reduction or an exponential: measures its real result, then each floating-point operand.
    magnitudes: Callable[[], list[Magnitudes]]

    @cached_property
    def form(self) -> Form:
        try:
            f0, f1, f2, f4 = (self.apply(partial(_made_up, scale, torch.Generator())) for scale in (0, 1, 2, 4))
        except (RuntimeError, ValueError):
            return Form.OTHER
        if _same(f2 + f0, 2 * f1) and _same(f4 + f0, 2 * f2):
            return Form.PLUS_ONE if _same(f0.abs(), torch.ones_like(f0)) else Form.LINEAR
        identities = {
            Form.PRODUCT: (f4 + 8 * f1, 6 * f2 + 3 * f0),
            Form.QUOTIENT: (f1, f2 if self.variables > 1 else 2 * f2),
            Form.EXPONENTIAL: (f2, f1 * f1),
            Form.LOGARITHM: (f4 + f1, 2 * f2),
        }
        return next((form for form, sides in identities.items() if _same(*sides)), Form.OTHER)


def steps_of(evidence: Evidence, index: int, dataflow: Dataflow) -> dict[OpRole, Step]:
    """Returns a side's own steps that round real numbers. A traced kernel runs once more, on its real inputs."""
    steps: dict[OpRole, Step] = {}
    roles = dataflow.roles

    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        value = evaluate_as_declared(node, operands)
        if node.dtype and operands:
            steps[roles[node]] = _node_step(node, operands, [roles[source].table for source in node.operands], value)
        return value

    for op in filter(evidence.interpreter.computes, evidence.ops[index]):
        if op.trace:
            execute(op, real_value, inside=TraceOptions(evaluate))
        elif roles[op].dtype and op.outputs[0].dtype.is_floating_point:
            steps[roles[op]] = _operator_step(op, dataflow)
    return steps


def _operator_step(op: Op, dataflow: Dataflow) -> Step:
    result = op.outputs[0]
    given = {name: ref for name, ref in op.arguments.items() if isinstance(ref, Ref) and ref.version and ref.inexact}
    variables = {
        name
        for name, ref in given.items()
        if ref.version and not (dataflow.roles[ref.version.op].table and _is_uniform(ref.real))
    }

    def apply(made_up: _Operands) -> torch.Tensor:
        assert result.version
        made = execute(op, real_value, lambda name, tensor: made_up(tensor.shape) if name in variables else tensor)
        return result.view(made[result.version])

    def magnitudes() -> list[Magnitudes]:
        # An operand that was written in place is on the tape as the version before.
        before = (ref.view(v.before.real) for ref in op.written if (v := ref.version) and v.before)
        return [_magnitudes(tensor) for tensor in (result.real, *before, *(ref.real for ref in given.values()))]

    reduces = bool(op.traits.multiplicands) or any(math.prod(r.size) > math.prod(result.size) for r in given.values())
    return Step(apply, len(variables), reduces, magnitudes)


def _node_step(node: Node, operands: Sequence[Any], tables: list[bool], result: torch.Tensor) -> Step:
    floats = {i: x for i, x in enumerate(operands) if isinstance(x, torch.Tensor) and x.is_floating_point()}
    shapes = {i: x.shape for i, x in floats.items() if not (tables[i] and _is_uniform(x))}
    constants = [None if i in shapes else x for i, x in enumerate(operands)]
    reduces = bool(node.multiplicands) or any(x.numel() > result.numel() for x in floats.values())
    is_measured = node.adds or reduces or node.name.startswith("exp")
    magnitudes = [_magnitudes(tensor) for tensor in (result, *floats.values())] if is_measured else [Magnitudes()] * 2

    def apply(made_up: _Operands) -> Any:
        return evaluate_exactly(node, [made_up(shapes[i]) if i in shapes else x for i, x in enumerate(constants)])

    return Step(apply, len(shapes), reduces, lambda: magnitudes)


def _magnitudes(tensor: torch.Tensor) -> Magnitudes:
    sizes = tensor.double().abs().flatten()
    sizes = sizes[sizes > 0]
    return Magnitudes(float(sizes.min()), float(sizes.median()), float(sizes.max())) if len(sizes) else Magnitudes()


def _made_up(scale: float, generator: torch.Generator, shape: Sequence[int]) -> torch.Tensor:
    return (torch.rand(tuple(shape), generator=generator, dtype=torch.float64, device="cpu") + 0.5) * scale


def _is_uniform(tensor: torch.Tensor) -> bool:
    return bool((tensor == tensor.flatten()[:1]).all())


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first - second).abs() <= 1e-9 * (1 + second.abs().nan_to_num(0.0, 0.0))).all())
