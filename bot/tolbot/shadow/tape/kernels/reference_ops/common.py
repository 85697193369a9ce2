"""What the forms share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tolbot.shadow.tape.trace import NoFloat64Error

# Returns what the operator does. None, or a result that is left out, stays as it really was.
ReferenceOp = Callable[..., Any]
Keep = Callable[[Mapping[str, Any], Any], dict[str, Any]]


def refuse(options: Mapping[str, Any], *names: str) -> None:
    """For arguments that a form cannot follow, if they are set."""
    for name in names:
        if isinstance(value := options.get(name), torch.Tensor) or value:
            raise NoFloat64Error(f"tolbot has no float64 form of it with `{name}`")


def gradients(
    function: Callable[..., Sequence[torch.Tensor | None]],
    inputs: Sequence[torch.Tensor | None],
    of_results: Sequence[torch.Tensor | None],
) -> list[torch.Tensor | None]:
    """A backward operator, from its forward form. A check may run where autograd is off."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x if x is None else x.detach().clone().requires_grad_() for x in inputs]
        pairs = zip(function(*leaves), of_results, strict=False)
        total = torch.stack([(y * grad.clone()).sum() for y, grad in pairs if y is not None and grad is not None]).sum()
        found = iter(torch.autograd.grad(total, [x for x in leaves if x is not None], materialize_grads=True))
    return [x if x is None else next(found) for x in leaves]
