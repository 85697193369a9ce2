"""Ways to run the steps inside a traced kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tolbot.shadow.analysis.stochastic_rounding import STOCHASTIC_ERROR_RATIO, StochasticRounder
from tolbot.shadow.tape.ops import Op
from tolbot.shadow.tape.trace import Evaluate, Node, exactly
from tolbot.tensors.dtypes import bits, held_in, to_nearest

# Given a step and its own dtype, says which it is to work in.
Plan = Callable[[Op | Node, torch.dtype], torch.dtype]


def stochastic(dice: StochasticRounder) -> Evaluate:
    """As some correct device might. Like `Dice.round`, it errs √2 times as much as that would."""

    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        share = node.jitter * STOCHASTIC_ERROR_RATIO
        if share:
            operands = [dice.perturb(x, share) if _is_float(x) else x for x in operands]
        value = exactly(node, operands)
        if node.dtype is None or node.literal is not None:
            return held_in(value, node.dtype) if node.dtype else value
        flat = (dice.perturb(value, share) if share else value).reshape(-1)
        rounded = dice.round_to(flat, node.dtype).view(value.shape)
        return rounded if value.is_contiguous() else torch.empty_like(value).copy_(rounded)

    return evaluate


def by_plan(plan: Plan, rereads: bool) -> Evaluate:
    """With `rereads`, a step that works in its own dtype reads no more digits than that holds."""

    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        if node.dtype is None:
            return exactly(node, operands)
        dtype = plan(node, node.dtype)
        if rereads and dtype == node.dtype and not node.casts:
            sources = zip(node.operands, operands, strict=True)
            operands = [reread(x, source.dtype, dtype) if _is_float(x) else x for source, x in sources]
        return planned(exactly(node, operands), node.dtype, dtype)

    return evaluate


def with_numbers(numbers: Mapping[float, float]) -> Evaluate:
    def evaluate(node: Node, operands: Sequence[Any]) -> Any:
        value = exactly(node, operands)
        moved = None if operands or node.literal is None else numbers.get(node.literal)
        return value if moved is None else torch.full_like(value, moved)

    return evaluate


def planned(values: torch.Tensor, own: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    """A dtype that is only tried on must not overflow."""
    if bits(dtype) >= bits(torch.float64):
        return values
    return held_in(values, dtype) if bits(dtype) >= bits(own) else to_nearest(values, bits(dtype))


def reread(values: torch.Tensor, held: torch.dtype | None, working: torch.dtype) -> torch.Tensor:
    return held_in(values, held) if held and bits(held) >= bits(working) else values


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
