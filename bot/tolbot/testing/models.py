"""`check_model`, which compares the error of a model's candidate form with that of its eager form, against float64."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from tolbot.capture import current
from tolbot.capture.comparison import Comparison
from tolbot.tensors.ratio import Ratio
from tolbot.testing.accurate import MULTIPLIER_FOR_16_BITS, assert_all, compare
from tolbot.testing.fresh_compile import ensure_compiled
from tolbot.testing.model_runs import MakeOptimizer, Model, Task
from tolbot.testing.references import References
from tolbot.testing.trees import format_path, leaves


@dataclass(frozen=True)
class ModelResult:
    """The outputs of the three runs, and the errors of each compared value, by names like `['grad']['fc.bias']`."""

    candidate: Any
    eager: Any
    float64: Any
    ratios: dict[str, Ratio]


def check_model(
    model: Model,
    inputs: Any,
    *,
    compile: bool | Callable[[Model], Model] | None = None,
    autocast: torch.dtype | None = None,
    device: str | torch.device | None = None,
    candidate: Model | None = None,
    train: bool = False,
    loss: Callable[[Any], torch.Tensor] | None = None,
    optimizer: MakeOptimizer | None = None,
    multiplier: float | None = None,
) -> ModelResult:
    """Asserts by the ratio rule that a candidate form of `model` is as accurate as its eager form.

    `inputs` is a tensor, a tuple or list of arguments, or a mapping of keyword arguments. Each run has its own copy
    of them and of the model. The candidate is `torch.compile(model)`, unless any of these, which combine, is given:

    - `compile`: True, or a function from a model to its compiled form.
    - `autocast`: a dtype.
    - `device`: where the candidate runs. The reference stays where the model is.
    - `candidate`: another module or function that takes the same inputs.

    `train` adds a backward pass and one optimizer step, and compares gradients, parameters and buffers too.
    """
    __tracebackhide__ = True
    if getattr(candidate, "func", candidate) is torch.compile:
        compile, candidate = candidate, None
    if not (compile or autocast or device or candidate is not None):
        if compile is not None:
            raise ValueError("compile=False leaves no candidate. Give `autocast`, `device` or `candidate`.")
        compile = True
    if train and isinstance(model, torch.nn.Module) and not isinstance(candidate, torch.nn.Module | None):
        raise TypeError("A function has no gradients to compare. Give a module as `candidate`, or use `compile`.")
    model = getattr(model, "_orig_mod", model)
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs if type(inputs) in (tuple, list) else (inputs,)
    model_device = _device_of(model, inputs)
    candidate_device = torch.device(device or model_device)
    task = Task(inputs, train, loss, optimizer, tuple({model_device, candidate_device}))
    references = References(
        model, task, model_device, autocast, emulated=not (compile or device or candidate is not None)
    )

    transform = torch.compile if compile is True else compile or None
    with _compile_guard(transform, bool(references.eager.rng_devices)):
        result = task.run(
            model if candidate is None else candidate,
            lambda tensor: tensor.to(device) if device else tensor,
            torch.autocast(candidate_device.type, autocast) if autocast else None,
            transform,
        )
    references.require_same_draws(result)

    multiplier = MULTIPLIER_FOR_16_BITS if autocast and multiplier is None else multiplier
    comparisons = compare(
        "check_model", result.values, references.eager_values_for(result), references.golden.values, multiplier
    )
    references.remeasure_near_misses(comparisons)
    assert_all(map(_with_sides, comparisons))
    ratios = {format_path(comparison.item): comparison.ratio for comparison in comparisons if comparison.ratio}
    return ModelResult(result.output, references.plain_output(), references.golden.output, ratios)


def _compile_guard(transform: Callable[..., Any] | None, random: bool) -> AbstractContextManager[None]:
    """Returns a context that makes sure that something is compiled, if `transform` is `torch.compile`."""
    if getattr(transform, "func", transform) is not torch.compile:
        return nullcontext()
    test, caller = current.running_test(), sys._getframe(2)
    return ensure_compiled(
        (test.id, caller.f_code, caller.f_lasti) if test and test.continue_on_failure else None, random=random
    )


def _with_sides(comparison: Comparison) -> Comparison:
    comparison.sides = "candidate", "reference"
    return comparison


def _device_of(model: Model, inputs: Any) -> torch.device:
    """Returns the device of the first parameter or input tensor, or the CPU if there is none."""
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    tensors = (*parameters, *(value for _, value in leaves(inputs) if isinstance(value, torch.Tensor)))
    return tensors[0].device if tensors else torch.device("cpu")
