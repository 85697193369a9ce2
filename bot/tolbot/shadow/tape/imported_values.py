"""Puts imported values (from outside torch) on the tape: linked to their origin if any, or else as a new source."""

from collections.abc import Sequence

import torch

from tolbot.shadow.tape.exported_values import ExportedValues
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.kernels.gather import Gather, Selection
from tolbot.shadow.tape.ops import Kind, Ref
from tolbot.shadow.tape.storages import Storages, fills_storage, flat_view, is_plain, ref_to
from tolbot.tensors.conversion import as_tensor
from tolbot.tensors.dtypes import literal_precision

OUTSIDE = "code outside torch"
# A snapshot of a compared value: a tensor on the tape, a copy of an array, or a Python number.
Value = Ref | torch.Tensor | float | complex


def snapshot(storages: Storages, exported: ExportedValues, operand: object) -> Value:
    """Captures an operand's current value for a later `to_tape`, since the operand may have changed by then."""
    if isinstance(operand, torch.Tensor) and is_plain(operand):
        return storages.read(operand)
    if known := exported.origin_of_number(operand):
        return known
    if type(operand) in (float, int, complex):
        return operand + 0.0  # type: ignore[operator]
    values = as_tensor(operand)
    storages.budget.spend(values.nbytes)
    return values.clone()


def to_tape(storages: Storages, exported: ExportedValues, value: Value) -> Ref:
    """Returns a snapshot as a tensor on the tape.

    Values with no origin count as input data if they look like literals, and otherwise as the result of opaque code.
    """
    if isinstance(value, Ref):
        return value
    values = as_tensor(value).clone()
    if ref := link_to_origin(storages, exported, values):
        return ref
    is_literal = literal_precision(values) is not None
    if not is_literal and not values.ndim and values.dtype == torch.float64 and values.float() == values:
        values = values.float()  # A number that is exact in float32 is taken to come from float32.
    return storages.add_source(values, *((Kind.DATA, "data") if is_literal else (Kind.OPAQUE, OUTSIDE)))


def stack_scalars(storages: Storages, exported: ExportedValues, numbers: Sequence[Value]) -> Ref:
    """Returns the scalars from the iterations of a loop as one vector on the tape."""
    refs = [number for number in numbers if isinstance(number, Ref) and number.dtype.is_floating_point]
    if len(refs) == len(numbers):
        return gather(storages, Selection(refs, torch.arange(len(refs))), None)
    values = (number.real if isinstance(number, Ref) else as_tensor(number) for number in numbers)
    return to_tape(storages, exported, torch.cat([value.reshape(1) for value in values]))


def link_to_origin(storages: Storages, exported: ExportedValues, tensor: torch.Tensor) -> Ref | None:
    """Tapes the tensor's storage as a copy of exported values that match it. Returns None if none do."""
    flat = flat_view(tensor)
    origins = exported.origins(tensor if fills_storage(tensor) and tensor.is_contiguous() else flat)
    if not origins:
        return None
    other_origin = gather(storages, origins[1], None) if origins[1:] else None
    gathered = gather(storages, origins[0], other_origin, flat)
    if gathered.dtype != flat.dtype:
        cast = storages.new_op(Kind.COMPUTED, "_to_copy")
        cast.arguments, cast.reads = {"self": gathered, "dtype": flat.dtype}, list(filter(None, [gathered.version]))
        cast.kernel = AtenKernel(torch.ops.aten._to_copy.default, cast.arguments)
        cast.returned = [storages.write(flat, cast)]
    return ref_to(tensor, storages.version(tensor))


def gather(storages: Storages, selection: Selection, other_origin: Ref | None, flat: torch.Tensor | None = None) -> Ref:
    """Tapes a `Gather` of the selection. Its output is `flat` itself if that has the dtype of the sources."""
    selection = selection.merged()
    values = selection.take([ref.real for ref in selection.sources])
    storages.budget.spend(selection.indices.nbytes)
    op = storages.new_op(Kind.COMPUTED, Gather.name)
    op.kernel, op.arguments = Gather(selection, other_origin), {"sources": selection.sources}
    op.reads = list(dict.fromkeys(ref.version for ref in selection.sources if ref.version))
    op.returned = [storages.write(flat if flat is not None and flat.dtype == values.dtype else values, op)]
    return op.outputs[0]
