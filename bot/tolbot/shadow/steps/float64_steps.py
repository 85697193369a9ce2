"""Runs the operators behind a check's operands in float64, and summarises each result as a step."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from msgspec.structs import replace

from tolbot.model.entries import Tolerance
from tolbot.numerics.thresholds import MAX_CONSTANT_ELEMENTS
from tolbot.protocol.steps import Computation, Position, Result, Signature, Source, Step
from tolbot.shadow.analysis.error_norms import difference, norm_of
from tolbot.shadow.analysis.execute import Buffers
from tolbot.shadow.analysis.interpreter import Interpreter, RoundingConfig
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.analysis.op_names import module_path
from tolbot.shadow.analysis.python_scalars import is_exact_literal, scalar_uncertainty
from tolbot.shadow.steps.signatures import error_of, flat_values, signature_of
from tolbot.shadow.tape.budget import OverBudgetError
from tolbot.shadow.tape.imported_values import OUTSIDE
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, ancestors
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.shadow.tape.trace import Node
from tolbot.tensors.dtypes import bits, looks_rounded, widened

# A step inside a kernel has no real values. Its error is estimated on this many elements of an emulated run.
_SAMPLE = 64
# Unused work is summarised too if it is no more than the needed work plus this.
_MORE_ELEMENTS, _MORE_OPERATORS = 1 << 20, 500
_FEW_INTEGERS = 4
_real_path = cache(os.path.realpath)


class Float64Steps:
    """The steps behind some operands."""

    def __init__(
        self,
        operands: Mapping[Position, tuple[Ref, bool]],
        inputs: Collection[Op],
        recording: TapeRecorder,
        checker: OpChecker,
        deadline: float,
    ) -> None:
        """`operands` maps each one's position to its tensor, and whether it is stored. `inputs` count as data."""
        self._operands = operands
        refs = [ref for ref, _ in operands.values()]
        # What numpy or Python computed may come from any tensor that was exported before.
        self._imported = {op for op in ancestors(ref.version for ref in refs) if op.name == OUTSIDE}
        # Such a result may have so few digits that the tape took it for a literal.
        bare = (ref.version.op for ref, is_stored in operands.values() if ref.version and not is_stored)
        self._imported.update(op for op in bare if op.name == "data" and not op.code)
        imported = [op.index for op in self._imported]
        self._exported = [
            ref for ref in recording.exported.refs if ref.version and ref.version.op.index < max(imported, default=0)
        ]
        self._interpreter = Interpreter([*refs, *self._exported], inputs, checker, deadline)
        checker.budget.ensure_available(8 * self._interpreter.peak_elements)
        self._interpreters = [self._interpreter]
        # The other version may need a value that this one computes but doesn't use. That is no difference.
        needed = set(self._interpreter.ops)
        unused = [op for op in recording.storages.ops[: max(op.index for op in needed)] if op not in needed]
        if _elements(unused) <= _elements(needed) + _MORE_ELEMENTS and len(unused) <= len(needed) + _MORE_OPERATORS:
            arithmetic = [op for op in unused if op.is_arithmetic]
            earlier = ancestors((version for op in arithmetic for version in op.reads), stop=needed)
            ends = [ref for op in arithmetic if op not in earlier for ref in op.outputs]
            with suppress(OverBudgetError):
                wider = Interpreter([*refs, *self._exported, *ends], inputs, checker, deadline)
                checker.budget.ensure_available(8 * wider.peak_elements)
                self._interpreters.insert(0, wider)
        self._steps: dict[Ref | Node, Step] = {}
        # For each precision of `.item()` results: the tape index from which on there are some.
        numbers = sorted((ref.version.op.index, bits(ref.dtype)) for ref in recording.numbers.values() if ref.version)
        self._items = [(index, each) for each, index in {each: index for index, each in numbers[::-1]}.items()]
        self._samples: dict[Node, torch.Tensor] = {}
        self._sums: dict[Node, list[float]] = {}
        self._module_path = cache(module_path)

    def computation(self, tolerance: Tolerance) -> Computation:
        """Returns the steps in order, then one for each operand as the check sees it."""
        values = self._run_freely() or self._run(frozen=True)
        if self._samples:
            self._interpreter.run(RoundingConfig("steps", "nearest", watch_nodes=self._note_error))
        float64_errors = self._float64_errors()
        steps, made_by = self._in_order()
        results: list[Result] = []
        for (position, (ref, is_stored)), exact in zip(self._operands.items(), values, strict=False):
            # Under `rtol`, a small element counts as much as a large one.
            unit = max(tolerance.atol, 1e-30) / tolerance.rtol if tolerance.rtol else None
            step = _measured(Step(name="the operand", source=Source.MOVE, time=0, reads=[]), ref, exact, unit)
            step.reads = made_by[ref.version]
            if float64_errors:
                step.float64_error = error_of(*float64_errors[len(results)], unit)
            step.time = ref.version.op.index + 1 if ref.version else 0
            worst = norm_of(difference(widened(ref.real), exact).double()).worst if ref.inexact else 0.0
            is_data = all(op.kind is Kind.DATA or op.traits.moves for op in ancestors([ref.version]))
            results.append(Result(position, len(steps), worst, is_stored, is_data))
            steps.append(step)
        return Computation(steps, results)

    def _run_freely(self) -> list[torch.Tensor] | None:
        """Runs with float64's own masks and indices. Returns None if those lead to other shapes than the real run's."""
        for interpreter in self._interpreters:
            self._interpreter = interpreter
            with suppress(RuntimeError, IndexError):
                return self._run(frozen=False)
        self._interpreter = self._interpreters[0]
        return None

    def _run(self, *, frozen: bool) -> list[torch.Tensor]:
        self._steps.clear()
        config = RoundingConfig("steps", frozen=frozen, watch_nodes=self._note_node)
        return self._interpreter.run(config, watch=self._note_op)

    def _float64_errors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Estimates each step's own error in float64, if the test works in it, by moving every input by its last bit.

        Returns each operand without and with those moves.
        """
        arithmetic = (step for step in self._steps.values() if step.source is Source.ARITHMETIC)
        if not any(step.bits == bits(torch.float64) for step in arithmetic):
            return []
        first: dict[Ref, Signature] = {}

        def note(op: Op, made: Buffers) -> None:
            for ref in (ref for ref in op.outputs if ref.version in made and ref in self._steps):
                signature = signature_of(flat_values(ref.view(made[ref.version])))  # type: ignore[index]
                self._steps[ref].float64_error = signature.distance(first.setdefault(ref, signature))

        with suppress(RuntimeError):  # A move may take a value out of an operator's domain.
            configs = (RoundingConfig("steps", perturbation=share) for share in (0.0, 2.0**-52))
            return list(zip(*(self._interpreter.run(config, watch=note) for config in configs), strict=True))
        return []

    def _note_op(self, op: Op, made: Buffers) -> None:
        for ref in op.outputs:
            if ref.version in made and op.kind is not Kind.EMPTY:
                self._steps[ref] = _measured(self._step_of(op), ref, ref.view(made[ref.version]))

    def _step_of(self, op: Op) -> Step:
        computes = self._interpreter.computes(op)
        source = Source.ARITHMETIC if op.is_arithmetic else Source.MOVE
        if not computes:
            source = (
                Source.DATA if op.kind in (Kind.DATA, Kind.EMPTY) or op in self._interpreter.inputs else Source.OPAQUE
            )
        name = op.kernel.name if op.kernel else op.name
        name, source = (OUTSIDE, Source.IMPORTED) if op in self._imported else (name, source)
        step = Step(name=name, source=source, time=op.index, reads=[], autograd_node=op.autograd_node)
        step.numbers = tuple(value for value in op.arguments.values() if type(value) in (int, float))
        step.rounded_numbers = _rounded(step.numbers)
        # Python may have computed a number from the results of `.item()`.
        if items := [significand for index, significand in self._items if index < op.index]:
            step.rounded_numbers += tuple(n for n in step.numbers if type(n) is float and not is_exact_literal(n))
            step.rounded_to = min(step.rounded_to, *items) if step.rounded_numbers else step.rounded_to
        if op.code:
            step.file, step.line = _real_path(op.code.co_filename), op.line
            step.module = op.modules and self._module_path(*op.modules)
            step.is_in_a_layer = op.modules is not None and type(op.modules[1]).__module__.startswith("torch.nn.")
        if op.kind is Kind.DATA and op.outputs and math.prod(op.outputs[0].size) <= MAX_CONSTANT_ELEMENTS:
            step.is_rounded_constant = op.outputs[0].inexact and looks_rounded(op.outputs[0].real)
        return step

    def _note_node(self, node: Node, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel():
            flat = flat_values(value)
            step = Step(
                name="a step of a kernel", source=Source.ARITHMETIC if node.dtype else Source.MOVE, time=0, reads=[]
            )
            step.signature, step.bits = signature_of(flat), bits(node.dtype or torch.float64)
            step.is_trivial = _is_trivial(flat) and node.literal is None
            step.numbers = () if node.literal is None else (node.literal,)
            step.rounded_numbers = _rounded(step.numbers)
            self._steps[node], self._samples[node] = step, flat[:_SAMPLE].clone()
            self._sums[node] = [float(flat.abs().sum()), float(flat.sum()), step.signature.norm**2]

    def _note_error(self, node: Node, value: Any) -> None:
        if (step := self._steps.get(node)) and step.signature:
            error = float(torch.dist(flat_values(value)[:_SAMPLE], self._samples[node]))
            step.error = error * math.sqrt(step.signature.elements / len(self._samples[node]))

    def _in_order(self) -> tuple[list[Step], dict[Version | None, list[int]]]:
        """Returns the steps in the order of the tape, linked to those that they read, and the steps of each version."""
        steps: list[Step] = []
        made_by: dict[Version | None, list[int]] = defaultdict(list)
        for op in self._interpreter.ops:
            exported = [ref.version for ref in self._exported] if op in self._imported else []
            reads = [index for version in (*op.reads, *exported) for index in made_by[version]]
            if self._interpreter.computes(op) and op.trace:
                reads = reads + self._add_nodes(op, reads, steps)
            for ref in op.outputs:
                made_by[ref.version].append(len(steps))
                if ref not in self._steps and op.kind is Kind.DATA:  # Only a frozen mask or index needed it.
                    self._steps[ref] = _measured(self._step_of(op), ref, ref.real)
                steps.append(replace(self._steps.get(ref) or self._step_of(op), reads=reads))
        return steps, made_by

    def _add_nodes(self, op: Op, inputs: list[int], steps: list[Step]) -> list[int]:
        """Appends the steps inside a kernel. Returns the indices of those that give its results."""
        assert op.trace
        outer, index_of = self._step_of(op), dict[Node, int]()
        parts: dict[object, list[Node]] = defaultdict(list)
        place, ordinal = None, 0
        for node in op.trace.nodes:
            step = self._steps.get(node) or Step(name="a store", source=Source.MOVE, time=0, reads=[])
            step.reads = [
                i for operand in node.operands for i in ([index_of[operand]] if operand in index_of else inputs)
            ]
            step.time, step.module, step.autograd_node = op.index, outer.module, op.autograd_node
            step.file, step.line = (_real_path(node.file), node.line) if node.file else (outer.file, outer.line)
            index_of[node] = len(steps)
            steps.append(step)
            place, ordinal = (node.file, node.line), ordinal + 1 if place == (node.file, node.line) else 0
            parts[place, ordinal] += [node] if step.signature else []
        for nodes in filter(None, parts.values()):
            size, signed, squares = map(math.fsum, zip(*(self._sums[node] for node in nodes), strict=True))
            for node in nodes:
                self._steps[node].total = Signature(-1, size, signed, math.sqrt(squares))
                self._steps[node].tiles = len(nodes)
        stores = (node for node in op.trace.nodes if node not in self._steps)
        return [index_of[node] for node in (*stores, *op.trace.results) if node in index_of]


def _elements(ops: Collection[Op]) -> int:
    return sum(version.length for op in ops if op.is_arithmetic for version in op.output_versions)


def _measured(step: Step, ref: Ref, exact: torch.Tensor, unit: float | None = None) -> Step:
    """Fills in what the step's values show."""
    flat = flat_values(exact, unit)
    step.signature, step.bits, step.is_trivial = signature_of(flat), bits(ref.dtype), _is_trivial(flat)
    step.error = 0.0 if step.source not in (Source.ARITHMETIC, Source.MOVE) else error_of(ref.real, exact, unit)
    return step


def _is_trivial(flat: torch.Tensor) -> bool:
    """Returns whether the values are a few whole numbers, or all the same one, as zeros are."""
    if len(flat) <= _FEW_INTEGERS:
        return all(value.is_integer() for value in flat.tolist())
    return float(flat[0]).is_integer() and bool((flat == flat[0]).all())


def _rounded(numbers: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(n for n in numbers if type(n) is float and 1e-30 < abs(n) < 1e30 and scalar_uncertainty(n))
