"""A trace: the floating-point work inside a Triton launch or a compiled graph, as a straight line of steps.

A kernel is traced once, on its real inputs and rounding to its declared dtypes, so the trace takes the branches that
were really taken. It can then be re-executed in any precision, far faster than in an interpreter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tolbot.devices.tf32 import truncate
from tolbot.tensors.dtypes import bits, round_to_dtype


class NoFloat64Error(RuntimeError):
    """Raised when a kernel cannot run in float64. The message is a clause that gives the reason, after "since"."""


@dataclass(eq=False, slots=True)
class Node:
    """One step of a trace."""

    # None for an input.
    function: Callable[..., Any] | None
    operands: tuple["Node", ...] = ()
    file: str = ""
    line: int = 0
    # The offset of the instruction that made it, which tells the operations on one line apart.
    instruction: int = 0
    # The dtype that its result is rounded to. None if it only moves values, or if its result is not floating-point.
    dtype: torch.dtype | None = None
    # The relative error by which a correct implementation may perturb its operands and its result.
    jitter: float = 0.0
    adds: bool = False
    periodic: bool = False
    # How many of its leading operands are multiplicands, and whether they are truncated to TF32.
    multiplicands: int = 0
    tf32: bool = False
    # What a correct chip computes in place of `function`, if it keeps fewer digits than its dtype has.
    on_chip: Callable[..., Any] | None = None
    casts: bool = False
    # It rounded integers, such as positions.
    lost_integers: bool = False
    # The literal in the source code whose value it holds.
    literal: float | None = None
    # For a load: the indices of the elements that it reads from its first operand.
    loads: torch.Tensor | None = None
    # What messages call it, as ATen would. Empty for most steps that only move values.
    name: str = ""
    # For a mask, an index or a floor: the value that it had when traced. If it `steers` a branch or an address, the
    # trace is invalid for any other value.
    decision: torch.Tensor | None = None
    steers: bool = False


Evaluate = Callable[[Node, Sequence[Any]], Any]


def evaluate_exactly(node: Node, operands: Sequence[Any]) -> Any:
    """Evaluates a node in float64, with no further rounding."""
    assert node.function
    return node.function(*operands)


def evaluate_as_declared(node: Node, operands: Sequence[Any]) -> Any:
    """Evaluates a node and rounds the result correctly to its declared dtype, truncating TF32 operands first."""
    if node.tf32:
        operands = [truncate(x.float()).double() if i < node.multiplicands else x for i, x in enumerate(operands)]
    value = node.on_chip(*operands) if node.on_chip else evaluate_exactly(node, operands)
    return round_to_dtype(value, node.dtype) if node.dtype else value


class TraceOptions(NamedTuple):
    """The options for running the steps inside a kernel."""

    evaluate: Evaluate = evaluate_exactly
    # Whether decisions (masks, indices, floors) keep their traced values instead of being recomputed.
    frozen: bool = True
    watch: Callable[[Node, Any], None] | None = None


@dataclass
class Trace:
    """The steps of a kernel, in execution order."""

    inputs: list[Node]
    nodes: list[Node] = field(default_factory=list)
    results: list[Node | None] = field(default_factory=list)
    # If only some of a Triton launch's programs were traced: how many, as text for a message.
    sample: str | None = None
    # What tracing cost, in steps on small blocks. Zero where that was not counted.
    work: float = 0.0

    def run(self, inputs: Sequence[Any], inside: TraceOptions) -> list[Any]:
        """Evaluates the steps on these inputs and returns the results. Steps may write into the inputs."""
        values: dict[Node, Any] = dict(zip(self.inputs, inputs, strict=True))
        for node, dead in zip(self.nodes, self._dead_after, strict=True):
            if node.decision is None:
                values[node] = inside.evaluate(node, [values[operand] for operand in node.operands])
            else:
                values[node] = node.decision if inside.frozen else _recompute_decision(node, node.decision, values)
            if inside.watch:
                inside.watch(node, values[node])
            for operand in dead:
                del values[operand]
        return [node and values[node] for node in self.results]

    @cached_property
    def has_decisions(self) -> bool:
        """Returns whether any step derives a mask, an index or a floor from floating-point values."""
        return any(node.decision is not None for node in self.nodes)

    @cached_property
    def upcast_nodes(self) -> set[Node]:
        """Returns the steps that round to less than float32 and are later upcast, even through a store and a load."""
        wide = bits(torch.float32)
        casts = (node for node in self.nodes if node.casts and node.dtype and bits(node.dtype) >= wide)
        seen, pending = set[Node](), [operand for cast in casts for operand in cast.operands]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += () if node.dtype else node.operands
        return {node for node in seen if node.dtype and bits(node.dtype) < wide and node.literal is None}

    @cached_property
    def _dead_after(self) -> list[list[Node]]:
        """Returns, for each node, the values that no later node reads and that can be freed."""
        last = {operand: index for index, node in enumerate(self.nodes) for operand in node.operands}
        kept = set(self.results)
        dead: list[list[Node]] = [[] for _ in self.nodes]
        for operand, index in last.items():
            if operand not in kept:
                dead[index].append(operand)
        return dead


def _recompute_decision(node: Node, decision: torch.Tensor, values: dict[Node, Any]) -> torch.Tensor:
    """Recomputes a decision. Raises if it steers a branch or an address and differs from the traced value."""
    value: torch.Tensor = evaluate_exactly(node, [values[operand] for operand in node.operands]).to(decision.dtype)
    if node.steers and not torch.equal(value, decision):
        raise RuntimeError("a branch or an address comes out differently")
    return value
