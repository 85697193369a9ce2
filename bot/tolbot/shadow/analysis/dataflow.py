"""Classifies each step behind a side by its purpose: a table, a matmul's operand, an addition in a running sum."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType

import torch

from tolbot.numerics.thresholds import (
    MAX_CONSTANT_ELEMENTS,
    MAX_LOOP_BODY_STEPS,
    MAX_LOOP_PATHS,
    MIN_LOOP_ADDITIONS,
    TABLE_AS_DATA_SHARE,
)
from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.tape.ops import Kind, Line, Op, Ref, in_order
from tolbot.shadow.tape.trace import Node, Trace
from tolbot.tensors.dtypes import bits, literal_precision


@dataclass(eq=False)
class RunningSum:
    """A chain of additions in which each adds to the total of the one before."""

    additions: int = 1
    # What is added is a function of the total so far, as in a residual stream. A moving average doesn't count.
    has_feedback: bool = False


@dataclass(eq=False, slots=True)
class OpRole:
    """The purpose of one step: an operator, or a node inside a traced kernel."""

    index: int
    line: Line
    # None for a step that rounds nothing.
    dtype: torch.dtype | None
    parents: list["OpRole"] = field(default_factory=list)
    # It depends on no floating-point data, like a table of positions or frequencies.
    table: bool = False
    # It rounds an operand of a matmul, a convolution or a solver.
    operand: bool = False
    # It is a cast that the test or autocast asks for, or one that quantizes.
    asked_for: bool = False
    # It goes into a sine or a floor, so its absolute error counts, however large the value is.
    position: bool = False
    # It is a cast to 16 bits inside a kernel, which then upcasts the value again and computes on with it.
    temporary_downcast: bool = False
    adds: bool = False
    # It only moves, adds or scales what it is given.
    linear: bool = False
    sum: RunningSum | None = None
    # For an addition: its position in its sum, and how many additions up to it added a function of the total.
    addition_number: int = 1
    fed_back: int = 0

    @property
    def is_exact(self) -> bool:
        """Returns whether the step's value counts as exact, so that the inputs' rounding doesn't excuse its own."""
        return self.position or (self.temporary_downcast and not self.operand)

    @property
    def running_sum(self) -> RunningSum | None:
        """Returns the sum that the step belongs to, if that has enough additions to be a loop."""
        return self.sum if self.sum and self.sum.additions >= MIN_LOOP_ADDITIONS else None


class Dataflow:
    """The roles of a side's operators, and of the steps inside its traced kernels."""

    def __init__(self, evidence: Evidence, index: int, test_code: Collection[CodeType]) -> None:
        self._evidence, self._side, self._test_code = evidence, evidence.sides[index], test_code
        self.roles: dict[Op | Node, OpRole] = {}
        # The steps in which the side itself rounds.
        self.rounding_steps: list[OpRole] = []
        ops, own = in_order(self._side.ops), set(filter(evidence.interpreter.computes, evidence.ops[index]))
        self._data = self._find_data(ops)
        given = (ref for op in evidence.interpreter.ops if op in self._side.ops and op not in own for ref in op.outputs)
        self._coarsest_input = min((bits(ref.dtype) for ref in given if math.prod(ref.size) > 1), default=64)
        for op in ops:
            self._add_operator(op, op in own)
        for op in own:  # Casting a model also casts its table of frequencies, which nobody means to do.
            self.roles[op].asked_for &= not (op.weight and self.roles[op].position)

    def _find_data(self, ops: list[Op]) -> set[Op]:
        """Returns the operators that supply data. If none does, a shared table of about the result's size counts."""
        sources = (op for op in ops if self._evidence.kind(op) in (Kind.DATA, Kind.OPAQUE))
        data = {op for op in sources if any(map(_is_data, op.outputs))}
        shared = (op for op in ops if op in self._evidence.inputs and op in self._evidence.interpreter.ops)
        least = math.prod(self._side.ref.size) * TABLE_AS_DATA_SHARE
        return data or {op for op in shared if any(ref.inexact and math.prod(ref.size) >= least for ref in op.outputs)}

    def _add_operator(self, op: Op, own: bool) -> None:
        parents = [self.roles[version.op] for version in op.reads if version.op in self.roles]
        line = (op.code.co_filename, op.line) if op.code else ("", 0)
        if own and op.trace:
            self._add_trace(op, op.trace, line)
            return
        dtype = next((ref.version.dtype for ref in op.outputs if ref.inexact and ref.version), None)
        rounds = own and (op.is_arithmetic or op.traits.casts)
        role = self._add(op, line, dtype if rounds else None, parents, op.traits.adds)
        role.linear = not op.is_arithmetic or (op.traits.correctly_rounded and _is_linear(role))
        if own and (op.traits.discrete or op.traits.periodic):
            _mark_positions(parents)
        role.table &= op not in self._data
        if own and op.traits.casts and dtype:
            of_input = not any(map(_computed, parents))
            whole_side = bits(dtype) < self._coarsest_input
            quantizes = dtype.itemsize == 1
            role.asked_for = (
                op.autocast
                or quantizes
                or (of_input and not role.table and (whole_side or op.weight or op.code in self._test_code))
            )
        names = op.traits.multiplicands or (op.arguments if op.traits.solves else ())
        for ref in (op.arguments.get(name) for name in names) if own else ():
            if isinstance(ref, Ref) and ref.version and ref.version.op in self.roles:
                _mark_operand(self.roles[ref.version.op])

    def _add_trace(self, op: Op, trace: Trace, line: Line) -> None:
        for node, given in zip(trace.inputs, op.arguments["inputs"], strict=True):
            version = given.version if isinstance(given, Ref) else None
            version = version.before if version and version.op is op else version
            self._add(node, line, None, [self.roles[version.op]] if version else [])
        read: set[Node] = set()
        for node in trace.nodes:
            read.update(node.operands)
            parents = [self.roles[operand] for operand in node.operands]
            role = self._add(node, (node.file, node.line) if node.file else line, node.dtype, parents, node.adds)
            role.asked_for = node.dtype is not None and node.dtype.itemsize == 1
            role.linear = not node.jitter and _is_linear(role)
            if node.periodic or (node.decision is not None and node.decision.is_floating_point()):
                _mark_positions(parents)
            for parent in parents[: node.multiplicands]:
                _mark_operand(parent)
        for node in trace.upcast_nodes:
            self.roles[node].temporary_downcast = node.casts
        self._add(
            op, line, None, [self.roles[node] for node in trace.nodes if node not in read or node in trace.results]
        )

    def _add(
        self, step: Op | Node, line: Line, dtype: torch.dtype | None, parents: list[OpRole], adds: bool = False
    ) -> OpRole:
        role = self.roles[step] = OpRole(
            len(self.roles), line, dtype, parents, all(p.table for p in parents), adds=adds
        )
        if dtype:
            self.rounding_steps.append(role)
        if adds and dtype:
            _join_sum(role)
        return role


def is_downcast(op: Op) -> bool:
    """Returns whether the operator casts floating-point values to fewer bits."""
    source = op.arguments.get("src", op.arguments.get("self")) if op.traits.casts else None
    if source is None or not op.outputs or not getattr(source, "inexact", False):
        return False
    return bits(op.outputs[0].dtype) < bits(source.dtype)


def _is_data(ref: Ref) -> bool:
    """Returns whether a tensor is floating-point data. A single number or a short list of literals is a constant."""
    return (
        ref.inexact
        and math.prod(ref.size) > 1
        and (math.prod(ref.size) > MAX_CONSTANT_ELEMENTS or literal_precision(ref.real) is None)
    )


def _computed(role: OpRole) -> bool:
    return role.dtype is not None or any(parent.dtype is not None for parent in role.parents)


def _mark_operand(role: OpRole) -> None:
    """Marks a step as an operand of a matmul or a solver, back through any moves to the step that rounds it."""
    pending = [role]
    while pending:
        if not (role := pending.pop()).operand:
            role.operand = True
            pending += () if role.dtype else role.parents


def _mark_positions(pending: list[OpRole]) -> None:
    """Marks steps as positions, back through the sums and scalings that made them."""
    pending = list(pending)
    while pending:
        if not (role := pending.pop()).position and (role.linear or role.table):
            role.position = True
            pending += role.parents


def _is_linear(role: OpRole) -> bool:
    return role.adds or sum(not parent.table for parent in role.parents) <= 1


def _join_sum(role: OpRole) -> None:
    """Adds an addition to the running sum that it continues, or starts a new sum with it."""
    path = next(_paths_to_previous_addition(role), None)
    if path is None:
        role.sum = RunningSum()
        return
    previous, total = path[-1], path[-1].sum
    assert total
    role.addition_number = previous.addition_number + 1
    total.additions = max(total.additions, role.addition_number)
    if role.addition_number <= 2 * MIN_LOOP_ADDITIONS:
        role.fed_back = previous.fed_back + _feeds_back(role, previous)
        total.has_feedback |= role.fed_back >= MIN_LOOP_ADDITIONS - 1
    for step in path:
        step.sum = total if step.sum is None or step.sum.additions < total.additions else step.sum


def _paths_to_previous_addition(role: OpRole) -> Iterator[list[OpRole]]:
    """Yields the paths back to additions that this one may continue: the nearest first, then the longest sum."""
    paths = [[role]]
    for _ in range(MAX_LOOP_BODY_STEPS):
        paths = list({parent: [*path, parent] for path in paths for parent in path[-1].parents}.values())[
            :MAX_LOOP_PATHS
        ]
        additions = (path for path in paths if path[-1].adds and path[-1].sum)
        joined = [path for path in additions if path[-1].line == role.line or _only_passes_on(path)]
        yield from sorted(joined, key=lambda path: -path[-1].addition_number)


def _only_passes_on(path: list[OpRole]) -> bool:
    """Returns whether one addition goes into the next with at most a scaling between, as in an unrolled loop."""
    return all(step.linear and not step.adds for step in path[1:-1])


def _feeds_back(role: OpRole, previous: OpRole) -> bool:
    """Returns whether the previous addition also reaches this one by a second path that is not linear."""
    reached: dict[OpRole, bool] = {previous: False}
    between, pending = {role}, [role]
    while pending:
        fresh = {parent for parent in pending.pop().parents if parent.index > previous.index} - between
        between |= fresh
        pending += fresh
    for step in sorted(between - {role}, key=lambda step: step.index):
        if ways := [reached[parent] for parent in step.parents if parent in reached]:
            reached[step] = any(ways) or not step.linear
    ways = [reached[parent] for parent in set(role.parents) if parent in reached]
    return len(ways) > 1 and any(ways)
