"""One element on the tape or inside a Triton launch, and the step back from it if it is not finite."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tolbot.shadow.analysis.execute import execute, real_value
from tolbot.shadow.analysis.interpreter import OutOfTimeError
from tolbot.shadow.origins.causes import causes
from tolbot.shadow.tape.ops import Kind, Op, Version, map_arguments
from tolbot.shadow.tape.storages import Storages
from tolbot.shadow.tape.trace import Node, NoFloat64Error, Trace, TraceOptions, evaluate_as_declared
from tolbot.shadow.tape.triton.launches import TritonLaunch
from tolbot.tensors.dtypes import round_to_dtype

# A step's inputs are held in float64 up to four times: as they are, and with more or fewer values made finite.
_BYTES_PER_INPUT = 4 * 8


class Stored(NamedTuple):
    """An element of a storage, as `reader` saw it. The check itself is no reader."""

    version: Version
    at: int
    reader: Op | None = None
    # The last launch that stored to the storage, but not to this element.
    skipped_by: Op | None = None


class InKernel(NamedTuple):
    """An element of the value of one step inside a Triton launch."""

    launch: Op
    node: Node
    at: int


Element = Stored | InKernel


class Step(NamedTuple):
    """What gave an element its value. With no `causes`, the value begins here."""

    op: Op
    value: float
    causes: Sequence[Element] = ()
    node: Node | None = None
    # The value is a constant or data, and so may be a deliberate mask.
    given: bool = False
    # The dtype whose range the value exceeds, if it is finite in float64.
    overflows: torch.dtype | None = None
    # The operator can't be rerun, so it may only have passed the value on.
    opaque: bool = False


class Steps:
    """Steps back from non-finite elements, by rerunning single steps on the inputs that they really had."""

    def __init__(self, storages: Storages, deadline: float) -> None:
        self._budget, self._deadline, self._end = storages.budget, deadline, len(storages.ops)
        self._launches: dict[Version, list[Op]] = defaultdict(list)
        for op in storages.ops:
            for version in op.reads if isinstance(op.kernel, TritonLaunch) else ():
                self._launches[version].append(op)
        self._values: tuple[Op | None, dict[Node, torch.Tensor]] = None, {}

    def back(self, element: Element) -> Step:
        self._check_time()
        return self._in_kernel(element) if isinstance(element, InKernel) else self._in_storage(element)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError

    def _in_storage(self, element: Stored) -> Step:
        version, at, op = element.version, element.at, element.version.op
        value = float(version.real[at])
        # A launch that stores NaN over NaN changes no bits, so the tape has it only as a reader.
        read_at = element.reader.index if element.reader else self._end
        for launch in (launch for launch in reversed(self._launches[version]) if launch.index < read_at):
            trace = _trace_of(launch)
            if trace and (stored := self._store_to(launch, launch.reads.index(version), at)):
                return Step(launch, value, [stored])
            if (not trace or trace.sample) and op.kind is Kind.EMPTY:
                return Step(launch, value, opaque=True)
        if op.kind is Kind.EMPTY:
            return Step(op, value)
        if isinstance(op.kernel, TritonLaunch) and version.before and (trace := _trace_of(op)):
            if stored := self._store_to(op, op.reads.index(version.before), at):
                return Step(op, value, [stored])
            if not trace.sample and not version.before.real[at].isfinite():
                return Step(op, value, [Stored(version.before, at, op, element.skipped_by or op)])
        elif op.kind is Kind.COMPUTED:
            try:
                return self._rerun(op, version, at, value)
            except (RuntimeError, TypeError):  # It has no float64 implementation.
                pass
        before = version.before or (op.reads[0] if op.reads and not op.kernel else None)
        if before and op.kind is not Kind.DATA and before.op.kind is Kind.EMPTY:
            before = None  # A NaN that it wrote looks the same as the NaN that it left.
        if before and before.length == version.length and repr(float(before.real[at])) == repr(value):
            return Step(op, value, [Stored(before, at, op)])
        return Step(op, value, given=op.kind is Kind.DATA, opaque=op.kind is not Kind.DATA)

    def _rerun(self, op: Op, version: Version, at: int, value: float) -> Step:
        # The earliest input comes first, since a residual connection is the shortest way back.
        reads = sorted(dict.fromkeys(op.reads), key=lambda read: read.op.index)
        self._budget.ensure_available(_BYTES_PER_INPUT * sum(each.length for each in (*reads, version)))
        inputs = [real_value(read) for read in reads]

        def exactly(values: Sequence[torch.Tensor]) -> torch.Tensor:
            self._check_time()
            return execute(op, dict(zip(reads, values, strict=True)).__getitem__)[version][at]

        found = causes(
            lambda values: float(round_to_dtype(exactly(values), version.dtype)), inputs, at / version.length
        )
        if found:
            return Step(op, value, [Stored(reads[position], index, op) for position, index in found])
        exact = exactly(inputs)
        overflows = bool(exact.isfinite() and round_to_dtype(exact, version.dtype).isinf())
        return Step(op, value, given=_is_given(op, value), overflows=version.dtype if overflows else None)

    def _in_kernel(self, element: InKernel) -> Step:
        launch, node, at = element
        trace, values = launch.trace, self._values_in(launch)
        assert trace and node.function
        value = float(values[node].reshape(-1)[at])
        if math.isfinite(value):  # The real kernel gave what its source doesn't.
            return Step(launch, math.nan, opaque=True)
        if node.operands and node.operands[0] in trace.inputs:  # A load, which shows its addresses if given them.
            storage = trace.inputs.index(node.operands[0])
            address = int(node.function(_positions(launch.reads[storage].length)).reshape(-1)[at])
            stored = self._store_to(launch, storage, address, before=node)
            return Step(launch, value, [stored or Stored(launch.reads[storage], address, launch)], node)
        operands = [values[operand] for operand in node.operands]

        def run(flats: Sequence[torch.Tensor]) -> float:
            shaped = [flat.view(operand.shape) for flat, operand in zip(flats, operands, strict=True)]
            return float(evaluate_as_declared(node, shaped).reshape(-1)[at])

        found = causes(run, [operand.reshape(-1) for operand in operands], at / values[node].numel())
        earlier = [InKernel(launch, node.operands[position], index) for position, index in found]
        overflows = node.dtype if node.function(*operands).reshape(-1)[at].isfinite() else None
        return Step(launch, value, earlier, node, given=not operands, overflows=overflows)

    def _store_to(self, launch: Op, storage: int, address: int, before: Node | None = None) -> InKernel | None:
        """Returns what the launch last stored at an address of one of its storages, if it stored anything there."""
        trace = launch.trace
        assert trace
        if trace.inputs[storage] not in trace.results:
            return None
        values, memory = self._values_in(launch), torch.full((launch.reads[storage].length,), -1.0)
        for node in reversed(trace.nodes[: trace.nodes.index(before) if before else None]):
            if node.function and node not in values and node.operands[0] is trace.inputs[storage]:
                source = values[node.operands[1]]
                node.function(memory, _positions(source.numel()).view(source.shape))
                if memory[address] >= 0:
                    return InKernel(launch, node.operands[1], int(memory[address]))
        return None

    def _values_in(self, launch: Op) -> dict[Node, torch.Tensor]:
        """Returns the value of each step of a launch, rounded as declared. Only a store has none."""
        if self._values[0] is not launch and launch.trace:
            self._values = launch, {}
            values, size = self._values[1], 8 * sum(version.length for version in launch.reads)

            def keep(node: Node, value: torch.Tensor | None) -> None:
                nonlocal size
                if value is not None:
                    values[node], size = value, size + value.nbytes
                    self._budget.ensure_available(size)

            launch.trace.run(list(map(real_value, launch.reads)), TraceOptions(evaluate_as_declared, watch=keep))
        return self._values[1]


def _trace_of(launch: Op) -> Trace | None:
    try:
        return launch.trace
    except NoFloat64Error:
        return None


def _positions(length: int) -> torch.Tensor:
    return torch.arange(length, dtype=torch.float64, device="cpu")


def _is_given(op: Op, value: float) -> bool:
    """Returns whether the operator was called with a Python number that is NaN or infinite, as the value is."""
    numbers: list[object] = []
    map_arguments(lambda _, argument: numbers.append(argument), op.arguments)
    return any(type(n) is float and (math.isnan(n) if math.isnan(value) else math.isinf(n)) for n in numbers)
