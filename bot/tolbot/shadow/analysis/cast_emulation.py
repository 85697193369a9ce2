"""Predicts what a side would return if some of its values were cast to a narrower dtype and back.

Two sides that make the same cast may agree in every bit, which a float64 run can't show. So whatever the casts don't
reach keeps its real value, and the rest runs again in its own dtypes.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from tolbot.shadow.analysis.evidence import Evidence
from tolbot.shadow.analysis.execute import Buffers, execute, real_value
from tolbot.shadow.tape.ops import Op, Ref, Version
from tolbot.shadow.tape.trace import Node, NoFloat64Error, TraceOptions, evaluate_as_declared
from tolbot.tensors.dtypes import round_to_dtype

# An operator's output, or a step inside a Triton kernel.
Value = Ref | Node


def result_with_casts(evidence: Evidence, index: int, casts: Mapping[Value, torch.dtype]) -> torch.Tensor:
    """Returns the side's result. Raises `RuntimeError` if what follows a cast can't run again."""
    result, changed = evidence.sides[index].ref, Buffers()
    ops = [op for op in evidence.interpreter.ops if op in evidence.sides[index].ops]
    last_use = {version: op for op in ops for version in op.reads if version is not result.version}

    def value_of(version: Version) -> torch.Tensor:
        return changed[version] if version in changed else real_value(version)

    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        value = evaluate_as_declared(node, operands)
        return round_to_dtype(value, casts[node]) if node in casts else value

    for op in ops:
        computed = evidence.interpreter.computes(op)
        inside = computed and op.trace and not casts.keys().isdisjoint(op.trace.nodes)
        if inside or (op not in evidence.inputs and not changed.keys().isdisjoint(op.reads)):
            if not computed:
                raise NoFloat64Error("an opaque step follows the cast")
            given = {version: value_of(version) for version in op.reads}
            made = _in_own_dtypes(op, given) or execute(op, value_of, inside=TraceOptions(evaluate, frozen=False))
            changed |= {
                v: round_to_dtype(flat, v.dtype) if flat.is_floating_point() else flat for v, flat in made.items()
            }
        for ref in op.outputs:
            if ref in casts and ref.version:
                view = ref.view(changed.setdefault(ref.version, value_of(ref.version)))
                view.copy_(round_to_dtype(view, casts[ref]))
        for version in op.reads:
            if last_use.get(version) is op:
                changed.pop(version, None)
    assert result.version
    return result.view(value_of(result.version))


def _in_own_dtypes(op: Op, given: Buffers) -> Buffers | None:
    """Runs PyTorch's own kernel, or returns None if it doesn't take these arguments."""
    dtypes = {name: ref.dtype for name, ref in op.arguments.items() if isinstance(ref, Ref)}
    if op.is_arithmetic and not op.trace:
        with suppress(RuntimeError):
            return execute(op, given.__getitem__, lambda name, tensor: tensor.to(dtypes.get(name, tensor.dtype)))
    return None
