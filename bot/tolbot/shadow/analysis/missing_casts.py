"""Finds the downcasts that only one side makes, and where the other side holds the same values.

The sides agree in float64, so a value is recognised by its float64 elements, in whatever shape or tile it comes.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch

from tolbot.shadow.analysis.cast_emulation import Value
from tolbot.shadow.analysis.dataflow import is_downcast
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.execute import Buffers
from tolbot.shadow.analysis.interpreter import RoundingConfig
from tolbot.shadow.tape.ops import Line, Op
from tolbot.shadow.tape.trace import Node
from tolbot.shadow.tape.triton.launches import TritonLaunch
from tolbot.tensors.dtypes import bits, round_to_dtype

# Positions of the elements that stand for a value, modulo its size. A large prime spreads them over rows and columns.
_SAMPLE = torch.arange(32, device="cpu") * 1_000_003
# The share of a sample that must be found. Padding may fill the rest of a tile.
_MATCHING_SHARE = 0.4
# A cast of more elements than this, and than the operands have, is not looked up.
_MOST_ELEMENTS = 1 << 22
# With more lines of narrow arithmetic than this beyond the other side's, casts are not what sets the sides apart.
_MOST_NARROW_LINES = 3


class Cast(NamedTuple):
    """A line of one side that casts down to a dtype. `function` has that line, and is empty inside a kernel."""

    side: int
    line: Line
    dtype: torch.dtype
    function: str


class MissingCast(NamedTuple):
    """A value of the other side that `cast` would round, and the line at which to round it."""

    cast: Cast
    value: Value
    line: Line
    # The operator that makes the value. Empty for an input.
    operator: str


class _Step(NamedTuple):
    op: Op
    value: Value
    line: Line | None
    dtype: torch.dtype
    # It computes the value, or first supplies it, and doesn't just pass it on.
    makes: bool
    casts_down: bool


def missing_casts(evidence: Evidence) -> list[MissingCast]:
    """Returns the values that lack a cast. It costs one float64 run, and none if no cast is likely."""
    if evidence.is_large_model:
        return []
    steps = [list(_steps(evidence, index)) for index in (0, 1)]
    casts = {value: cast for index in (0, 1) for value, cast in _likely_casts(evidence, steps, index).items()}
    if not casts:
        return []
    elements, samples = _watch(evidence, casts, {step.value for own in steps for step in own})
    found: list[MissingCast] = []
    hidden = {op for ops in evidence.ops for op in _inside_calls(ops)}
    for cast in sorted(elements, key=lambda cast: -bits(cast.dtype)):
        if others := [step for step in steps[1 - cast.side] if step.value in samples]:
            held = _are_among(torch.stack([samples[step.value] for step in others]), elements[cast], cast.dtype)
            found += _places(cast, [step for step, same in zip(others, held, strict=True) if same], hidden)
    return found


def _steps(evidence: Evidence, index: int) -> Iterator[_Step]:
    """Yields a side's floating-point values. An input has the line that first uses it."""
    own = evidence.ops[index]
    used_at = {version.op: op.place for op in reversed(own) for version in op.reads}
    for op in (op for op in evidence.interpreter.ops if op in evidence.sides[index].ops):
        is_input = op in evidence.inputs
        if isinstance(op.kernel, TritonLaunch) and evidence.interpreter.computes(op):
            for node in op.kernel.trace.nodes:
                if node.dtype and node.literal is None and node.decision is None:
                    line, is_narrow = (node.file, node.line) if node.file else op.place, node.dtype.itemsize < 4
                    yield _Step(op, node, line, node.dtype, not node.casts, node.casts and is_narrow)
        for ref in op.outputs:
            if ref.dtype.is_floating_point:
                line = used_at.get(op, op.place) if is_input else op.place
                yield _Step(op, ref, line, ref.dtype, is_input or not op.traits.moves, not is_input and is_downcast(op))


def _likely_casts(evidence: Evidence, steps: list[list[_Step]], index: int) -> dict[Value, Cast]:
    """Returns a side's downcasts that the other side may lack, judging by dtypes and lines alone."""
    own, other = steps[index], steps[1 - index]
    # Autocast and a model's dtype are the test's choice. A cast in a forward pass would round its gradients too.
    if any(s.casts_down and (s.op.autocast or s.op.weight) for s in own) or any(s.op.backward for s in other):
        return {}
    narrow = [
        len({s.line for s in side if s.makes and s.dtype.itemsize < 4 and s.op not in evidence.inputs})
        for side in (own, other)
    ]
    if narrow[0] > narrow[1] + _MOST_NARROW_LINES:
        return {}
    widest = max((bits(step.dtype) for step in other if step.makes), default=0)
    # A layer that runs on both sides casts on both.
    theirs = {(step.line, step.dtype) for step in other if step.casts_down and step.op.modules}
    return {
        step.value: Cast(
            index, step.line, step.dtype, step.op.code.co_name if step.op.code and not step.op.trace else ""
        )
        for step in own
        if step.casts_down and step.line and bits(step.dtype) < widest and (step.line, step.dtype) not in theirs
    }


def _watch(
    evidence: Evidence, casts: dict[Value, Cast], wanted: set[Value]
) -> tuple[dict[Cast, list[torch.Tensor]], dict[Value, torch.Tensor]]:
    """Runs both sides in float64. Returns all the elements that each cast rounds, and a sample of each wanted value."""
    elements: dict[Cast, list[torch.Tensor]] = {}
    samples: dict[Value, torch.Tensor] = {}
    # Sorting holds the elements four times over, in float64.
    room = min(max(_MOST_ELEMENTS, 2 * evidence.real[0].numel()), evidence.checker.budget.available / (4 * 8))

    def note(value: Value, tensor: Any) -> None:
        nonlocal room
        if value in wanted and tensor.numel():
            samples[value] = tensor.take(_SAMPLE % tensor.numel())
            if value in casts and tensor.numel() <= room:
                elements.setdefault(casts[value], []).append(tensor.abs().flatten())
                room -= tensor.numel()

    def note_outputs(op: Op, made: Buffers) -> None:
        for ref in op.outputs:
            if ref.version in made:
                note(ref, ref.view(made[ref.version]))

    evidence.run(RoundingConfig("casts", watch_nodes=note), note_outputs)
    return elements, samples


def _are_among(samples: torch.Tensor, elements: list[torch.Tensor], dtype: torch.dtype) -> list[bool]:
    """Returns whether each row is made of these elements, up to sign. Those that `dtype` holds exactly don't count."""
    known, samples = torch.cat(elements).nan_to_num_(0.0).sort().values, samples.abs()
    # Wide enough for a constant that was rounded to float32, unless that would let elements match by accident.
    slack = samples * min(max(1e-3 / len(known), 1e-12), 1e-7)
    found = torch.searchsorted(known, samples + slack) > torch.searchsorted(known, samples - slack)
    rounded = samples.isfinite() & (round_to_dtype(samples, dtype) != samples)
    return list(map(bool, (found & rounded).sum(1) > _MATCHING_SHARE * rounded.sum(1)))


def _inside_calls(ops: list[Op]) -> Iterator[Op]:
    """Yields the inner steps of calls that torch takes apart, such as attention. No edit can reach their results."""
    for _, call in groupby(ops, lambda op: (op.code, op.instruction)):
        steps = [op for op in call if op.is_arithmetic]
        yield from (op for op in steps if op.name != steps[-1].name)


def _operator(step: _Step) -> str:
    if isinstance(step.value, Node):
        return step.value.name
    return step.op.name if step.op.is_arithmetic and step.line == step.op.place and not step.op.trace else ""


def _places(cast: Cast, steps: list[_Step], hidden: set[Op]) -> list[MissingCast]:
    """Returns where to round the values of these steps, unless one of them already does."""
    if any(bits(step.dtype) <= bits(cast.dtype) for step in steps):
        return []
    steps = [step for step in steps if step.makes and step.op not in hidden]
    # A scale's values recur in its product with integer codes, wherever a code is 1.
    factors = {v.op for step in steps if step.op.name == "mul" for v in step.op.reads}
    steps = [step for step in steps if step.op not in factors]
    # What a kernel stores is known to the bit, so that is rounded, though the line to change is inside the kernel.
    stored = {step.op for step in steps if not isinstance(step.value, Node)}
    inside = {step.op: step.line for step in steps if isinstance(step.value, Node)}
    return [
        MissingCast(cast, step.value, line, _operator(step))
        for step in steps
        if not (isinstance(step.value, Node) and step.op in stored)
        and (line := step.line if isinstance(step.value, Node) else inside.get(step.op, step.line))
    ]
