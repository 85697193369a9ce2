"""Re-executes one taped operator, in float64 on the CPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from tolbot.shadow.tape.ops import Op, Ref, Version, map_arguments
from tolbot.shadow.tape.tf32 import TruncatingMode, Truncation
from tolbot.shadow.tape.trace import TraceOptions
from tolbot.tensors.dtypes import widened, widest_dtype

Buffers = dict[Version, torch.Tensor]
# Takes an argument's name and value, and returns the value to use. A `Truncation` instead applies to the matmuls and
# convolutions inside the operator.
InputTransform = Callable[[str, torch.Tensor], torch.Tensor] | Truncation
# Stands in for an operator's kernel: takes its float64 arguments, and returns its results.
Intercept = Callable[[Op, Mapping[str, Any], TraceOptions], Sequence[torch.Tensor | None]]
_EXACTLY = TraceOptions()
_ON_THE_CPU = {"device": torch.device("cpu"), "pin_memory": False, "non_blocking": False, "half_to_float": False}


def execute(
    op: Op,
    value_of: Callable[[Version], torch.Tensor],
    transform: InputTransform | None = None,
    inside: TraceOptions = _EXACTLY,
    numbers: Mapping[float, float] = {},
    reusable: Collection[Version] = (),
    intercept: Intercept | None = None,
) -> Buffers:
    """Runs an operator in float64, and returns the flat contents of the versions that it makes.

    `value_of` gives the flat contents of each input. `numbers` maps Python scalars to their replacements. The buffers
    of `reusable` inputs may be overwritten.
    """
    made: Buffers = {}
    for version in filter(None, (ref.version for ref in op.written)):
        before = version.before
        if version in made:
            continue
        if before is None or before.length != version.length:
            made[version] = widened(version.real)
        else:
            made[version] = value_of(before) if before in reusable else value_of(before).clone()

    def build(name: str, value: Any) -> Any:
        if type(value) is float:
            return numbers.get(value, value)
        if not isinstance(value, Ref):
            return widest_dtype(value) if isinstance(value, torch.dtype) else _ON_THE_CPU.get(name, value)
        if value.version is None:
            return torch.zeros(value.size, dtype=widest_dtype(value.dtype))
        written = value.version in made
        tensor = value.view(made[value.version] if written else value_of(value.version))
        if callable(transform) and value.inexact:
            tensor = tensor.copy_(transform(name, tensor)) if written else transform(name, tensor)
        return tensor.item() if value.number else tensor

    assert op.kernel
    arguments = map_arguments(build, op.arguments)
    with TruncatingMode(transform) if isinstance(transform, Truncation) else nullcontext():
        results = intercept(op, arguments, inside) if intercept else op.kernel.in_float64(arguments, inside)
    for index, ref in enumerate(op.returned):
        if ref and ref.version:
            _store(made, ref, ref.version, results[index] if index < len(results) else None)
    return made


def _store(made: Buffers, ref: Ref, version: Version, tensor: torch.Tensor | None) -> None:
    """Copies a returned tensor into its version's buffer, with the real result's layout."""
    # Some kernels return scratch tensors, whose shape differs from device to device.
    if tensor is None or (tuple(tensor.shape) != ref.size and 0 in (tensor.numel(), version.length)):
        made.setdefault(version, widened(version.real))
        return
    if tuple(tensor.shape) != ref.size:
        raise RuntimeError("the result has another shape in float64")
    dtype = widest_dtype(version.dtype)
    in_place = tensor.stride() == ref.stride and not (ref.offset or ref.negative or tensor.is_neg())
    if in_place and tensor.dtype == dtype and tensor.is_contiguous() and tensor.numel() == version.length:
        made[version] = tensor.view(-1)
    elif 0 in ref.stride and tensor.numel() > version.length:
        raise RuntimeError("the result overlaps itself")
    else:
        ref.view(made.setdefault(version, widened(version.real))).copy_(tensor)


def real_value(version: Version) -> torch.Tensor:
    """Returns what a version really held, flat and upcast to float64."""
    return widened(version.real)
