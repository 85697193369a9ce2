"""Types and helpers that the reference ops share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tolbot.shadow.tape.trace import NoFloat64Error

# Returns the operator's results. A result that is None or left out keeps its recorded value.
ReferenceOp = Callable[..., Any]
# Takes the real call's arguments and result, and returns extra keyword arguments for the reference op.
SaveArguments = Callable[[Mapping[str, Any], Any], dict[str, Any]]


def reject_arguments(options: Mapping[str, Any], *names: str) -> None:
    """Raises `NoFloat64Error` if any of the named arguments, which a reference op doesn't support, is set."""
    for name in names:
        if isinstance(value := options.get(name), torch.Tensor) or value:
            raise NoFloat64Error(f"tolbot has no float64 implementation of it with `{name}`")


def gradients(
    function: Callable[..., Sequence[torch.Tensor | None]],
    inputs: Sequence[torch.Tensor | None],
    grad_outputs: Sequence[torch.Tensor | None],
) -> list[torch.Tensor | None]:
    """Implements a backward operator by differentiating its forward `function`, and returns each input's gradient.

    It switches autograd on, since a check may run where that is off.
    """
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x if x is None else x.detach().clone().requires_grad_() for x in inputs]
        pairs = zip(function(*leaves), grad_outputs, strict=False)
        total = torch.stack([(y * grad.clone()).sum() for y, grad in pairs if y is not None and grad is not None]).sum()
        grads = iter(torch.autograd.grad(total, [x for x in leaves if x is not None], materialize_grads=True))
    return [x if x is None else next(grads) for x in leaves]
