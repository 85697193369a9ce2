"""Runs a fresh copy of a model once, and collects everything that is to be compared."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tolbot.tensors.ratio import is_inexact
from tolbot.testing.trees import Path, leaves

Model = Callable[..., Any]
Convert = Callable[[torch.Tensor], torch.Tensor]
MakeOptimizer = Callable[[Iterable[torch.nn.Parameter]], "torch.optim.Optimizer"]
LEARNING_RATE = 0.01


@dataclass(frozen=True)
class ModelRun:
    """The output of one run of a model, and every value to compare, by path."""

    output: Any
    values: dict[Path, Any]
    # The device types on which it drew random numbers.
    rng_devices: frozenset[str]


@dataclass(frozen=True)
class Task:
    """The inputs and training settings that all runs of a model share."""

    inputs: Any
    train: bool
    loss: Callable[[Any], torch.Tensor] | None
    optimizer: MakeOptimizer | None
    # The devices whose generators a run may use.
    devices: tuple[torch.device, ...]

    def run(
        self,
        model: Model,
        convert: Convert = lambda tensor: tensor,
        forward: AbstractContextManager[Any] | None = None,
        transform: Callable[[Model], Model] | None = None,
    ) -> ModelRun:
        """Runs a copy of the model on a copy of the inputs, from a fixed seed.

        `convert` is applied to the copied parameters and inputs, and `transform` to the copied model. `forward` is
        entered for the forward pass and the loss.
        """
        model = _copied(model, convert, self.train)
        inputs = tree_map_only(torch.Tensor, lambda tensor: self._input(tensor, convert), self.inputs)
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
        with self._same_random_numbers() as states, torch.set_grad_enabled(self.train):
            before = states()
            with forward or nullcontext():
                output = (transform(model) if transform else model)(*args, **kwargs)
                loss = self.loss(output) if self.loss else None
            values = {"output": output, "loss": loss}
            found = dict(leaves(values)) | (self._step(model, inputs, output, loss) if self.train else {})
            return ModelRun(output, found, frozenset(kind for kind, _ in states() - before))

    def _input(self, tensor: torch.Tensor, convert: Convert) -> torch.Tensor:
        return convert(tensor.detach().clone()).requires_grad_(self.train and tensor.requires_grad)

    def _step(self, model: Model, inputs: Any, output: Any, loss: torch.Tensor | None) -> dict[Path, Any]:
        """Runs the backward pass and one optimizer step. Returns the gradients, updated parameters and buffers."""
        (_default_loss(output) if loss is None else loss).backward()
        found: dict[Path, Any] = {
            ("input_grad", *path): value.grad
            for path, value in leaves(inputs)
            if getattr(value, "requires_grad", False)
        }
        if isinstance(model, torch.nn.Module):
            named = {_plain_name(name): p for name, p in model.named_parameters() if p.grad is not None}
            # Some optimizers write to the gradients.
            found |= {("grad", name): p.grad.clone() for name, p in named.items() if p.grad is not None}
            if named:
                make = self.optimizer or (lambda parameters: torch.optim.SGD(parameters, lr=LEARNING_RATE))
                make(list(named.values())).step()
            found |= {("updated", name): parameter.detach() for name, parameter in named.items()}
            found |= {("buffer", _plain_name(name)): buffer for name, buffer in model.named_buffers()}
        return {path: value for path, value in found.items() if value is not None}

    @contextmanager
    def _same_random_numbers(self) -> Iterator[Callable[[], set[tuple[str, bytes]]]]:
        """Seeds the generators and restores them afterwards. Yields a function that reads their states."""
        others = [(device, torch.get_device_module(device)) for device in self.devices if device.type != "cpu"]
        saved = torch.get_rng_state(), [module.get_rng_state(device) for device, module in others]
        torch.manual_seed(0)

        def states() -> set[tuple[str, bytes]]:
            found = [("cpu", torch.get_rng_state()), *((d.type, module.get_rng_state(d)) for d, module in others)]
            return {(kind, bytes(state.tolist())) for kind, state in found}

        try:
            yield states
        finally:
            torch.set_rng_state(saved[0])
            for (device, module), state in zip(others, saved[1], strict=True):
                module.set_rng_state(state, device)


def _copied(model: Model, convert: Convert, train: bool) -> Model:
    if not isinstance(model, torch.nn.Module):
        return model
    model = copy.deepcopy(model).train(train)
    model.zero_grad()
    return model._apply(convert)  # type: ignore[no-any-return]


def _plain_name(name: str) -> str:
    """Removes the prefix that `torch.compile` adds to the names of parameters and buffers."""
    return name.replace("_orig_mod.", "")


def _default_loss(output: Any) -> torch.Tensor:
    """Returns the default loss: a sum of the outputs with fixed random weights, each exact in every dtype.

    A plain mean would have no gradient through a softmax.
    """
    generator = torch.Generator().manual_seed(0)
    terms = []
    for _, value in leaves(output):
        if isinstance(value, torch.Tensor) and value.requires_grad and is_inexact(value):
            real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
            steps = torch.randint(1, 17, real.shape, generator=generator, device="cpu")
            weights = ((2 * steps - 17) / 16).to(real.device, real.dtype)
            terms.append((real * weights).sum())
    if not terms:
        raise ValueError("train=True, but no output requires a gradient. Unfreeze a parameter, or leave `train` out.")
    return sum(terms[1:], terms[0])
