"""Puts values that come from outside torch on the tape: at their origin if they have one, and else as a new source."""

from collections.abc import Sequence

import torch

from tolbot.shadow.tape.exported_values import ExportedValues
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.kernels.gather import Gather, Selection
from tolbot.shadow.tape.ops import Kind, Ref
from tolbot.shadow.tape.storages import Storages, fills_storage, flat_view, is_plain, ref_to
from tolbot.tensors.conversion import as_tensor
from tolbot.tensors.dtypes import typed_precision

OUTSIDE = "code outside torch"
# A compared value as it was at one moment: on the tape, a copy of an array, or a Python number.
Value = Ref | torch.Tensor | float | complex


def snapshot(storages: Storages, exits: ExportedValues, operand: object) -> Value:
    """Returns what `to_tape` needs later, when the operand itself may have changed."""
    if isinstance(operand, torch.Tensor) and is_plain(operand):
        return storages.read(operand)
    if known := exits.of_number(operand):
        return known
    if type(operand) in (float, int, complex):
        return operand + 0.0  # type: ignore[operator]
    values = as_tensor(operand)
    storages.budget.spend(values.nbytes)
    return values.clone()


def to_tape(storages: Storages, exits: ExportedValues, value: Value) -> Ref:
    if isinstance(value, Ref):
        return value
    values = as_tensor(value).clone()
    if ref := relink(storages, exits, values):
        return ref
    typed = typed_precision(values) is not None
    if not typed and not values.ndim and values.dtype == torch.float64 and values.float() == values:
        values = values.float()  # A number that fits float32 to the last bit came from there.
    return storages.source(values, *((Kind.DATA, "data") if typed else (Kind.OPAQUE, OUTSIDE)))


def stacked(storages: Storages, exits: ExportedValues, numbers: Sequence[Value]) -> Ref:
    """Returns one vector for the single numbers of a loop."""
    refs = [number for number in numbers if isinstance(number, Ref) and number.dtype.is_floating_point]
    if len(refs) == len(numbers):
        return _gather(storages, Selection(refs, torch.arange(len(refs))), None)
    values = (number.real if isinstance(number, Ref) else as_tensor(number) for number in numbers)
    return to_tape(storages, exits, torch.cat([value.reshape(1) for value in values]))


def relink(storages: Storages, exits: ExportedValues, tensor: torch.Tensor) -> Ref | None:
    """Records the tensor's storage as a copy of what left torch with the same values, if something did."""
    flat = flat_view(tensor)
    origins = exits.origins(tensor if fills_storage(tensor) and tensor.is_contiguous() else flat)
    if not origins:
        return None
    rival = _gather(storages, origins[1], None) if origins[1:] else None
    gathered = _gather(storages, origins[0], rival, flat)
    if gathered.dtype != flat.dtype:
        cast = storages.new_op(Kind.COMPUTED, "_to_copy")
        cast.arguments, cast.reads = {"self": gathered, "dtype": flat.dtype}, list(filter(None, [gathered.version]))
        cast.kernel = AtenKernel(torch.ops.aten._to_copy.default, cast.arguments)
        cast.returned = [storages.write(flat, cast)]
    return ref_to(tensor, storages.version(tensor))


def _gather(storages: Storages, selection: Selection, rival: Ref | None, flat: torch.Tensor | None = None) -> Ref:
    """The result is `flat` itself if that has the dtype of the sources."""
    selection = selection.merged()
    values = selection.take([ref.real for ref in selection.sources])
    storages.budget.spend(selection.places.nbytes)
    op = storages.new_op(Kind.COMPUTED, Gather.name)
    op.kernel, op.arguments = Gather(selection, rival), {"sources": selection.sources}
    op.reads = list(dict.fromkeys(ref.version for ref in selection.sources if ref.version))
    op.returned = [storages.write(flat if flat is not None and flat.dtype == values.dtype else values, op)]
    return op.outputs[0]
