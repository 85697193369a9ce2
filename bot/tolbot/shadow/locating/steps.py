"""One side of a comparison as a graph of steps: its operators, and the nodes inside its traced kernels."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import torch

from tolbot.shadow.analysis.interpreter import Interpreter
from tolbot.shadow.tape.ops import Kind, Line, Op, Ref, Version
from tolbot.shadow.tape.trace import Node, Trace

# The integer and boolean arguments that may be edited: operands, and options. Sizes and dtypes' codes are not.
_OPERANDS = {"self", "other", "value", "exponent", "min", "max", "fill_value"}
OPTIONS = {"alpha", "correction", "diagonal", "dim", "is_causal", "unbiased", "align_corners", "count_include_pad"}
_EXACT_ARITHMETIC = {"neg", "abs", "maximum", "minimum", "amax", "amin", "clip"}


@dataclass(eq=False, slots=True)
class Step:
    """An operator, a node inside a traced kernel, one result of such a kernel, or input data."""

    op: Op
    node: Node | None
    name: str
    place: Line | None
    parents: list["Step"]
    # It does arithmetic, as opposed to moving values.
    computes: bool = False
    is_kernel_result: bool = False
    # It makes a range of positions, or turns a kernel's integers into floats.
    counts: bool = False
    # Its operands that are single numbers, by position.
    numbers: dict[int, float] = field(default_factory=dict)

    @property
    def site(self) -> object:
        """Returns a key that is the same for each run of one operation in the source."""
        return self.place, (self.node or self.op.forward or self.op).instruction, self.name, self.op.backward


class StepGraph:
    """The steps of an interpreter's operators, in the order of the tape."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.steps: list[Step] = []
        self.of: dict[Op | Node | Ref, Step] = {}
        self.makers: dict[Version | None, list[Step]] = defaultdict(list)
        for op in interpreter.ops:
            if interpreter.computes(op) and op.trace:
                self._add_trace(op, op.trace)
                continue
            step = self._add(op, Step(op, None, op.name, op.place, []))
            if interpreter.computes(op):
                step.parents = [parent for version in op.reads for parent in self.makers[version]]
                step.computes, step.numbers = op.is_arithmetic and bool(op.reads), _numbers_of(op)
                step.counts = op.name == "arange"
            self.makers |= {version: [step] for version in op.output_versions}

    def _add(self, key: Op | Node | Ref, step: Step) -> Step:
        self.steps.append(step)
        self.of[key] = step
        return step

    def _add_trace(self, op: Op, trace: Trace) -> None:
        given = op.arguments["inputs"]
        makers: dict[Node, list[Step]] = {}
        for node, ref in zip(trace.inputs, given, strict=True):
            version = ref.version if isinstance(ref, Ref) else None
            makers[node] = self.makers[version.before if version and version.op is op else version]
        stores: dict[Node, list[Step]] = defaultdict(list)
        constants: dict[Node, float] = {}
        for node in trace.nodes:
            parents = [parent for operand in node.operands for parent in makers[operand]]
            place = (node.file, node.line) if node.file else op.place
            step = self._add(node, Step(op, node, node.name, place, parents))
            makers[node] = [step]
            step.computes = node.name in _EXACT_ARITHMETIC or bool(node.dtype and node.operands and not node.casts)
            if not step.computes and len(node.operands) == 1 and node.operands[0] in constants:
                constants[node] = constants[node.operands[0]]
            elif (number := _number_in(node)) is not None:
                constants[node] = number
            elif node.name == "store":
                stores[node.operands[0]].append(step)
            else:
                step.counts = node.casts and not (node.operands[0].operands or node.operands[0].dtype)
                step.numbers = {at: constants[each] for at, each in enumerate(node.operands) if each in constants}
        for result, ref in (*zip(trace.inputs, given, strict=True), *zip(trace.results, op.returned, strict=False)):
            if result and ref in op.outputs:
                parents = makers[result] + stores[result]
                step = Step(op, None, op.name, parents[-1].place if parents else op.place, parents)
                step.is_kernel_result = True
                self.makers[ref.version] = [self._add(ref, step)]


def _numbers_of(op: Op) -> dict[int, float]:
    found: dict[int, float] = {}
    for at, (name, value) in enumerate(op.arguments.items()):
        if type(value) is float or (isinstance(value, int) and name in _OPERANDS | OPTIONS):
            found[at] = value
        elif isinstance(value, Ref) and op.is_arithmetic and _is_one_typed_number(value):
            found[at] = value.real.item()
    return found


def _is_one_typed_number(ref: Ref) -> bool:
    """Returns whether it is a tensor such as `torch.tensor(1e-5)`."""
    version = ref.version
    return bool(version and version.length == 1 and version.op.kind is Kind.DATA and not version.op.kernel)


def _number_in(node: Node) -> float | None:
    """Returns the value of a node that is a single number. One that the kernel has as an integer stays one."""
    value = None if node.operands or not node.function else node.function()
    if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.is_floating_point():
        return None
    return float(value) if node.dtype else int(value)


def ancestry(steps: Iterable[Step], follows: Callable[[Step, Step], bool] = lambda step, parent: True) -> set[Step]:
    """Returns these steps and all that they depend on, through the links that it `follows`."""
    found, pending = set[Step](), list(steps)
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += (parent for parent in step.parents if follows(step, parent))
    return found


def by_site(steps: Collection[Step]) -> list[list[Step]]:
    """Groups the runs of each operation, such as the turns of a loop or the programs of a launch."""
    sites: dict[object, list[Step]] = defaultdict(list)
    for step in steps:
        sites[step.site].append(step)
    return list(sites.values())
