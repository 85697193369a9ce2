"""Functions that Inductor compiled, as kernels. They run in float64 as the FX graph that their code came from."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from tolbot.numerics.formats import TF32
from tolbot.shadow.tape import schemas
from tolbot.shadow.tape.call_site import is_user_file
from tolbot.shadow.tape.kernels.aten import AtenKernel, ulps_of_a_sum
from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.trace import Node, NoFloat64Error, Trace, TraceOptions, evaluate_as_declared
from tolbot.tensors.dtypes import widened, widest_dtype
from tolbot.tensors.internals.monkeypatch import Function

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_CPU = torch.device("cpu")


class CompiledGraph(TracedKernel):
    """One call of a compiled function."""

    name = "torch.compile"

    def __init__(self, graph: torch.fx.GraphModule, op: Op, before: Sequence[Any]) -> None:
        self._graph, self._reduced_precision, self._before = graph, op.reduced_precision, before
        self._written = [now is not was for now, was in zip(op.arguments["inputs"], before, strict=True)]

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        given = zip(arguments["inputs"], self._written, strict=True)
        inputs = [
            x.clone() if self._mutates and isinstance(x, torch.Tensor) and not written else x for x, written in given
        ]
        return [x if isinstance(x, torch.Tensor) else None for x in self.trace.run(inputs, inside)]

    @property
    def _mutates(self) -> bool:
        return any(
            getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in self._graph.graph.nodes
        )

    def _build_trace(self) -> Trace:
        """Interprets the FX graph on the real inputs, and returns a trace with one step for each operation."""
        trace, steps, values = Trace([]), {}, {}
        given = (widened(ref.version.real) if isinstance(ref, Ref) and ref.version else ref for ref in self._before)
        real = (ref.view(x) if isinstance(ref, Ref) else x for ref, x in zip(self._before, given, strict=True))
        for node in self._graph.graph.nodes:
            if node.op == "placeholder":
                steps[node], values[node] = Node(None), next(real)
                trace.inputs.append(steps[node])
            elif node.op == "output":
                trace.results = [steps.get(x) if isinstance(x, torch.fx.Node) else None for x in node.args[0]]
            else:
                sources = _sources(node)
                operands = [values[source] for source in sources]
                step = steps[node] = self._step(node, sources, operands)
                step.operands = tuple(steps[source] for source in sources)
                value = values[node] = evaluate_as_declared(step, operands)
                if _is_decision(node, operands, value):
                    step.decision = value.clone()
                trace.nodes.append(step)
        return trace

    def _step(self, node: torch.fx.Node, sources: list[torch.fx.Node], operands: list[Any]) -> Node:
        """Returns the trace node for an FX node, or raises `NoFloat64Error` if it can't run in float64."""
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self._graph)
            if not isinstance(constant, torch.Tensor):
                raise NoFloat64Error("it has control flow")
            return Node(widened(constant.detach().cpu()).clone)
        target: Any = node.target
        if not isinstance(target, torch._ops.OpOverload):
            if getattr(target, "__module__", None) not in ("_operator", "math", "torch"):
                raise NoFloat64Error(f"it calls `{getattr(target, '__name__', target)}`")
            item_dtype = target is operator.getitem and _dtype(node)
            return Node(_bind_arguments(node, sources, target), (), *_source_line(node), dtype=item_dtype or None)
        names = [argument.name for argument in target._schema.arguments]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        random = schemas.is_random(target) or given.get("dropout_p") or "inductor_" in target.name()
        if target.namespace not in ("aten", "prims") or (random and "force_stride" not in target.name()):
            raise NoFloat64Error(f"it {'draws random numbers in' if random else 'calls'} `{target.overloadpacket}`")
        kernel = AtenKernel(target, {key: _example_value(value) for key, value in given.items()})
        traits, dtype = kernel.traits, _dtype(node)
        casts = schemas.base_name(target) == "convert_element_type"
        moves = target.is_view or target._schema.is_mutable or (traits.moves and not traits.casts)

        def function(*args: Any, **kwargs: Any) -> Any:
            results = kernel.in_float64(dict(zip(names, args, strict=False)) | kwargs, TraceOptions())
            several = isinstance(node.meta.get("val"), list | tuple)
            return results if several else results[0] if results else target(*args, **kwargs)

        step = Node(_bind_arguments(node, sources, function), (), *_source_line(node), dtype=None if moves else dtype)
        step.name = schemas.base_name(target)
        step.adds, step.periodic, step.multiplicands = traits.adds, traits.periodic, len(traits.multiplicands)
        step.tf32 = self._reduced_precision.truncates(traits.matmul_kind) and _dtype(sources[0]) == torch.float32
        if not (moves or casts or traits.correctly_rounded):
            step.jitter = _jitter(node, sources, operands, traits.rounds_inside)
        if step.tf32 and not traits.multiplicands:  # It contains matmuls or convolutions.
            step.jitter = max(step.jitter, 2.0 ** (1 - TF32.bits))
        return step


def _sources(node: torch.fx.Node) -> list[torch.fx.Node]:
    """Returns a node's inputs, with the multiplicands first."""
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return list(node.all_input_nodes)
    given: dict[str, Any] = dict(zip((argument.name for argument in target._schema.arguments), node.args, strict=False))
    first = [
        given[name]
        for name in AtenKernel(target, {k: _example_value(v) for k, v in given.items()}).traits.multiplicands
    ]
    return [*first, *(source for source in node.all_input_nodes if source not in first)]


def _bind_arguments(node: torch.fx.Node, sources: list[torch.fx.Node], function: Function) -> Function:
    """Returns a function of the input values that calls `function` with the node's arguments, in float64 on CPU."""

    def apply(*operands: Any) -> Any:
        values = dict(zip(sources, operands, strict=True))

        def argument(value: Any) -> Any:
            if isinstance(value, torch.fx.Node):
                return values[value]
            return (
                widest_dtype(value)
                if isinstance(value, torch.dtype)
                else _CPU
                if isinstance(value, torch.device)
                else value
            )

        return function(*map_aggregate(node.args, argument), **map_aggregate(node.kwargs, argument))

    return apply


def _jitter(node: torch.fx.Node, sources: list[torch.fx.Node], operands: list[Any], rounds_inside: bool) -> float:
    """Returns the relative error that a correct implementation of the node may add internally."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor) and x.is_floating_point()]
    dtypes = [dtype for dtype in map(_dtype, sources) if dtype]
    if not tensors or not dtypes:
        return 0.0
    terms = 1 if torch.Tag.pointwise in getattr(node.target, "tags", ()) else max(_terms(node, x) for x in tensors)
    working = max(torch.finfo(dtype).eps for dtype in dtypes)
    return max(min(working, torch.finfo(torch.float32).eps) * ulps_of_a_sum(terms), working * rounds_inside)


def _terms(node: torch.fx.Node, operand: torch.Tensor) -> float:
    """Estimates how many terms are added up for one element of the result. A symbolic size counts as 1."""
    result = next(x for x in tree_leaves(node.meta["val"]) if isinstance(x, torch.Tensor))
    elements = math.prod(size for size in result.shape if isinstance(size, int))
    return max(operand.numel() / max(elements, 1), *operand.shape, 1)


def _is_decision(node: torch.fx.Node, operands: list[Any], value: Any) -> bool:
    """Returns whether the node derives a mask, an index or a floor from floating-point values."""
    if not isinstance(value, torch.Tensor) or not any(
        isinstance(x, torch.Tensor) and x.is_floating_point() for x in tree_leaves(operands)
    ):
        return False
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return not (value.is_floating_point() or value.is_complex()) or name in ("floor", "ceil", "round", "trunc", "sign")


def _example_value(value: Any) -> Any:
    """Returns the example value (a fake tensor) of an FX node, or any other argument unchanged."""
    return value.meta.get("val") if isinstance(value, torch.fx.Node) else value


def _dtype(node: torch.fx.Node) -> torch.dtype | None:
    """Returns the dtype of a node's result, or None unless that is a floating-point tensor."""
    value = node.meta.get("val")
    return value.dtype if isinstance(value, torch.Tensor) and value.is_floating_point() else None


def _source_line(node: torch.fx.Node) -> tuple[str, int]:
    """Returns the file and line of the user's code that a node was traced from, or `("", 0)`."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "") if is_user_file(file)]
    return frames[-1] if frames else ("", 0)
