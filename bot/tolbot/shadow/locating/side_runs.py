"""Runs one side in float64: to show each step's values, or with an edit to some steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from tolbot.shadow.analysis.error_norms import norm_of
from tolbot.shadow.analysis.execute import Buffers, Intercept
from tolbot.shadow.analysis.interpreter import Interpreter, RoundingConfig
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.locating.steps import Step, StepGraph, ancestry
from tolbot.shadow.tape.ops import Op, Ref, descendants
from tolbot.shadow.tape.trace import Node, TraceOptions, evaluate_exactly

# Takes a step, the function that it computes and its operands, and returns the step's new result.
Change = Callable[[Step, Callable[..., Any], Sequence[Any]], Any]
# What a run raises if an edit doesn't suit its step, or leads to other shapes or branches.
UNSUITED = RuntimeError, LookupError, TypeError, ValueError, AttributeError
# Work is counted in the time that one node of a trace takes, so that what is found doesn't depend on the machine.
_WORK_OF_AN_OPERATOR, _ELEMENTS_PER_WORK = 12, 4000


class SideRuns:
    """One side's steps and its runs."""

    def __init__(
        self, target: Ref, related: Sequence[Ref], inputs: Collection[Op], checker: OpChecker, deadline: float
    ) -> None:
        """`related` are other results of the same computation. Where they agree, they clear the steps behind them."""
        self._target, self._inputs, self._checker, self._deadline = target, inputs, checker, deadline
        self._interpreter = Interpreter([target, *related], inputs, checker, deadline)
        checker.budget.ensure_available(8 * self._interpreter.peak_elements)
        self.graph = StepGraph(self._interpreter)
        behind = ancestry(self.graph.makers[target.version])
        # The steps behind the target, and those of them that the side computes itself.
        self.behind = [step for step in self.graph.steps if step in behind]
        self.steps = [step for step in self.behind if self._interpreter.computes(step.op)]
        self._ops = Interpreter([target], inputs, checker, deadline).ops
        self._saved: Buffers = {}
        self._frozen = checker.allow_sampled
        self.spare_elements = checker.budget.available / 8 - self._interpreter.peak_elements
        self.is_edited, self.work = False, 0.0

    def watch(self, note: Callable[[Step, torch.Tensor], None], intercept: Intercept | None = None) -> None:
        """Calls `note` with each floating-point result of each step."""
        read = {version for op in self._interpreter.ops for version in op.reads}
        read |= {ref.version for ref in self._interpreter.targets if ref.version}

        def note_op(op: Op, made: Buffers) -> None:
            for ref in op.outputs:
                step = self.graph.of.get(op) or self.graph.of.get(ref)
                if step and ref.inexact and ref.version in made and ref.version in read:
                    note(step, ref.view(made[ref.version]))

        def note_node(node: Node, value: Any) -> None:
            if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
                note(self.graph.of[node], value)

        config = RoundingConfig("locating", frozen=self._frozen, watch_nodes=note_node, intercept=intercept)
        self._interpreter.run(config, watch=note_op)

    @cached_property
    def result(self) -> torch.Tensor:
        """Returns the float64 result. If the side is to be edited, it saves what values on the way fit in memory."""
        room = self.spare_elements / 3 if self.is_edited else 0

        def save(op: Op, made: Buffers) -> None:
            nonlocal room
            size = sum(map(len, made.values()))
            # A weight is as quick to cast again, and a patched buffer is overwritten by the next write.
            if op.is_arithmetic and op not in self._inputs and size <= room and not any(v.patches for v in made):
                self._saved |= made
                room -= size

        interpreter = Interpreter([self._target], self._inputs, self._checker, self._deadline)
        return interpreter.run(RoundingConfig("locating", frozen=self._frozen), watch=save)[0]

    @cached_property
    def scale(self) -> float:
        """Returns the RMS of the float64 result."""
        return norm_of(self.result.nan_to_num(0.0, 0.0, 0.0)).rms

    def edited(self, steps: Collection[Step], change: Change) -> torch.Tensor:
        """Returns the float64 result with a change to these steps. Only what depends on them runs again."""
        unchanged = {version.op for version in self._saved}.difference(descendants(self._ops, (s.op for s in steps)))
        interpreter = Interpreter([self._target], {*self._inputs, *unchanged}, self._checker, self._deadline)
        self.work += sum(_work_of(op) for op in interpreter.ops if interpreter.computes(op))
        intercept = self.intercept(steps, change)
        return interpreter.run(RoundingConfig("locating", frozen=self._frozen, intercept=intercept, given=self._saved))[
            0
        ]

    def intercept(self, steps: Collection[Step], change: Change) -> Intercept:
        """Returns a stand-in for the operators' kernels that makes a change to these steps."""
        edits = {step.node or step.op: step for step in steps}
        touched = {step.op for step in steps}

        def evaluate(node: Node, operands: Sequence[Any]) -> Any:
            assert node.function
            return change(edits[node], node.function, operands) if node in edits else evaluate_exactly(node, operands)

        def intercept(op: Op, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
            assert op.kernel
            if op in edits:
                return _changed_results(edits[op], change, arguments, inside)
            return op.kernel.in_float64(arguments, inside._replace(evaluate=evaluate) if op in touched else inside)

        return intercept


def _changed_results(
    step: Step, change: Change, arguments: Mapping[str, Any], inside: TraceOptions
) -> Sequence[torch.Tensor | None]:
    """Runs an operator with a change to its first result, which may be an argument that it writes in place."""
    kernel = step.op.kernel
    assert kernel
    operands = [x.clone() if step.op.written and isinstance(x, torch.Tensor) else x for x in arguments.values()]
    written = [name for name, ref in step.op.arguments.items() if ref in step.op.written]
    results: list[Any] = []

    def compute(*given: Any) -> Any:
        fresh = {n: x.clone() if n in written else x for n, x in zip(arguments, given, strict=True)}
        results[:] = kernel.in_float64(fresh, inside)
        return next((result for result in results if result is not None), None)

    first = change(step, compute, operands)
    if first is None:  # It writes a list of tensors in place.
        return results
    first = first.expand(step.op.outputs[0].size).contiguous()
    for name in written[:1]:
        arguments[name].copy_(first)
    at = next((at for at, result in enumerate(results) if result is not None), 0)
    return [*results[:at], first, *results[at + 1 :]]


def _work_of(op: Op) -> float:
    """Estimates what one float64 run of an operator costs."""
    elements = sum(version.length for version in (*op.reads, *op.output_versions))
    return (
        _WORK_OF_AN_OPERATOR
        + elements / _ELEMENTS_PER_WORK
        + (max(op.trace.work, len(op.trace.nodes)) if op.trace else 0)
    )
