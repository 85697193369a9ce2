"""The floating-point work inside a Triton launch or a compiled graph, as a straight line of steps.

It is traced once, on the real inputs and with the declared rounding, so it takes the branches that were really taken.
It can then run again far faster than an interpreter would, in any precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tolbot.devices.tf32 import truncate
from tolbot.tensors.dtypes import bits, held_in


class NoFloat64Error(RuntimeError):
    """The message completes "It has no twin, since"."""


@dataclass(eq=False, slots=True)
class Node:
    # None for an input.
    function: Callable[..., Any] | None
    operands: tuple["Node", ...] = ()
    file: str = ""
    line: int = 0
    # What its result is rounded to. None for one that only moves values, or that gives no floats.
    dtype: torch.dtype | None = None
    # How far, in proportion, a correct implementation may move its operands and its result on the way.
    jitter: float = 0.0
    adds: bool = False
    periodic: bool = False
    # How many of its first operands are multiplicands, and whether they are cut to TF32.
    multiplicands: int = 0
    tf32: bool = False
    casts: bool = False
    # It rounded whole numbers, such as positions.
    lost_integers: bool = False
    # The number in the source that it stands for.
    literal: float | None = None
    # For a mask, an index or a floor: as it came out. One that steers a branch or an address cannot be redone.
    decision: torch.Tensor | None = None
    steers: bool = False


Evaluate = Callable[[Node, Sequence[Any]], Any]


def exactly(node: Node, operands: Sequence[Any]) -> Any:
    assert node.function
    return node.function(*operands)


def as_declared(node: Node, operands: Sequence[Any]) -> Any:
    """With each result correctly rounded."""
    if node.tf32:
        operands = [truncate(x.float()).double() if i < node.multiplicands else x for i, x in enumerate(operands)]
    value = exactly(node, operands)
    return held_in(value, node.dtype) if node.dtype else value


class Inside(NamedTuple):
    """How to run the steps inside a kernel."""

    evaluate: Evaluate = exactly
    # Decisions stay as they came out.
    frozen: bool = True


@dataclass
class Trace:
    inputs: list[Node]
    nodes: list[Node] = field(default_factory=list)
    results: list[Node | None] = field(default_factory=list)
    # Says which, where it holds only some of a launch's programs.
    sample: str | None = None

    def run(self, inputs: Sequence[Any], inside: Inside) -> list[Any]:
        """Steps may write into the inputs."""
        values: dict[Node, Any] = dict(zip(self.inputs, inputs, strict=True))
        for node, spent in zip(self.nodes, self._spent, strict=True):
            if node.decision is None:
                values[node] = inside.evaluate(node, [values[operand] for operand in node.operands])
            else:
                values[node] = node.decision if inside.frozen else _redone(node, node.decision, values)
            for operand in spent:
                del values[operand]
        return [node and values[node] for node in self.results]

    @cached_property
    def decides(self) -> bool:
        return any(node.decision is not None for node in self.nodes)

    @cached_property
    def widened(self) -> set[Node]:
        """The steps that round to under float32, and whose result is then cast up, also from a store and a load."""
        wide = bits(torch.float32)
        casts = (node for node in self.nodes if node.casts and node.dtype and bits(node.dtype) >= wide)
        seen, pending = set[Node](), [operand for cast in casts for operand in cast.operands]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += () if node.dtype else node.operands
        return {node for node in seen if node.dtype and bits(node.dtype) < wide and node.literal is None}

    @cached_property
    def _spent(self) -> list[list[Node]]:
        """For each node, the values that nothing after it reads."""
        last = {operand: index for index, node in enumerate(self.nodes) for operand in node.operands}
        kept = set(self.results)
        spent: list[list[Node]] = [[] for _ in self.nodes]
        for operand, index in last.items():
            if operand not in kept:
                spent[index].append(operand)
        return spent


def _redone(node: Node, decision: torch.Tensor, values: dict[Node, Any]) -> torch.Tensor:
    value: torch.Tensor = exactly(node, [values[operand] for operand in node.operands]).to(decision.dtype)
    if node.steers and not torch.equal(value, decision):
        raise RuntimeError("a branch or an address comes out differently")
    return value
