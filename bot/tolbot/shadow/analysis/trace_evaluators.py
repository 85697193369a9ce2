"""Evaluators for the steps inside a traced kernel, each with its own way of rounding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO, StochasticRounder
from tolbot.shadow.tape.ops import Op
from tolbot.shadow.tape.trace import Evaluate, Node, evaluate_exactly
from tolbot.tensors.dtypes import bits, round_to_bits, round_to_dtype

# Takes a step and its own dtype, and returns the dtype that it is to work in.
DtypePlan = Callable[[Op | Node, torch.dtype], torch.dtype]


def stochastic(rounder: StochasticRounder) -> Evaluate:
    """Returns an evaluator that rounds stochastically, to imitate any correct device.

    As with `StochasticRounder.round`, its error is √2 times what such a device's would be.
    """

    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        share = node.jitter * STOCHASTIC_ERROR_RATIO
        if share:
            operands = [rounder.perturb(x, share) if _is_float(x) else x for x in operands]
        value = evaluate_exactly(node, operands)
        if node.dtype is None or node.literal is not None:
            return round_to_dtype(value, node.dtype) if node.dtype else value
        flat = (rounder.perturb(value, share) if share else value).reshape(-1)
        rounded = rounder.round_to(flat, node.dtype).view(value.shape)
        return rounded if value.is_contiguous() else torch.empty_like(value).copy_(rounded)

    return evaluate


def by_plan(plan: DtypePlan, narrow_inputs: bool) -> Evaluate:
    """Returns an evaluator that computes each step exactly, then rounds it to the dtype that `plan` gives it.

    With `narrow_inputs`, a step that keeps its own dtype reads no more digits than it really did, even if the step
    before it was widened.
    """

    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        if node.dtype is None:
            return evaluate_exactly(node, operands)
        dtype = plan(node, node.dtype)
        if narrow_inputs and dtype == node.dtype and not node.casts:
            sources = zip(node.operands, operands, strict=True)
            operands = [narrow_input(x, source.dtype, dtype) if _is_float(x) else x for source, x in sources]
        return round_to_planned(evaluate_exactly(node, operands), node.dtype, dtype)

    return evaluate


def with_numbers(numbers: Mapping[float, float]) -> Evaluate:
    """Returns an exact evaluator that replaces the literals in `numbers`."""

    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        value = evaluate_exactly(node, operands)
        moved = None if operands or node.literal is None else numbers.get(node.literal)
        return value if moved is None else torch.full_like(value, moved)

    return evaluate


def round_to_planned(values: torch.Tensor, own: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    """Rounds values to a planned dtype. If that is narrower than `own`, it is hypothetical and must not overflow."""
    if bits(dtype) >= bits(torch.float64):
        return values
    return round_to_dtype(values, dtype) if bits(dtype) >= bits(own) else round_to_bits(values, bits(dtype))


def narrow_input(values: torch.Tensor, declared: torch.dtype | None, working: torch.dtype) -> torch.Tensor:
    """Rounds an operand to its `declared` dtype, unless that is narrower than the step's `working` dtype."""
    return round_to_dtype(values, declared) if declared and bits(declared) >= bits(working) else values


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
