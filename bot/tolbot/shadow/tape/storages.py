"""Follows the contents of storages, and notices writes that no operator made."""

import gc
import math
from weakref import WeakKeyDictionary, WeakSet

import torch

from tolbot.shadow.tape.ops import Kind, Op, Ref, Version

# The copy itself, and two float64 values for each element while it is judged.
_EXTRA_BYTES_PER_ELEMENT = 16
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Storages made before the test now running: at import, or by an earlier test into a cache.
_older: WeakSet[torch.UntypedStorage] = WeakSet()


class OverBudgetError(Exception):
    pass


def note_existing_tensors() -> None:
    gc.unfreeze()  # Frozen objects are not listed.
    things = gc.get_objects()
    gc.freeze()
    for thing in things:
        if type(thing) in (torch.Tensor, torch.nn.Parameter) and is_plain(thing):
            _older.add(thing.untyped_storage())


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie in its own storage, in the usual way."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return False
    dispatches = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not dispatches and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


class Storages:
    def __init__(self, budget: float) -> None:
        self.ops: list[Op] = []
        self._current: WeakKeyDictionary[torch.UntypedStorage, Version] = WeakKeyDictionary()
        self._left = budget

    def close(self) -> None:
        _older.update(self._current.keys())

    def new_op(self, kind: Kind, name: str) -> Op:
        self.ops.append(Op(len(self.ops), kind, name))
        return self.ops[-1]

    def version(self, tensor: torch.Tensor) -> Version | None:
        return self._current.get(tensor.untyped_storage())

    def alias(self, tensor: torch.Tensor, version: Version) -> None:
        self._current[tensor.untyped_storage()] = version

    def source(self, tensor: torch.Tensor, kind: Kind, name: str, before: Version | None = None) -> Ref:
        """Records contents that come from outside the record."""
        op = self.new_op(kind, name)
        op.reads = [before] if before else []
        ref = self.write(tensor, op)
        op.returned = [ref]
        return ref

    def read(self, tensor: torch.Tensor) -> Ref:
        version = self.version(tensor)
        if version is None:
            older = tensor.untyped_storage() in _older or not tensor.numel()
            return self.source(tensor, *((Kind.DATA, "data") if older else (Kind.OPAQUE, "an unseen kernel")))
        flat = flat_view(tensor)
        if flat.dtype != version.real.dtype:
            ref = self.source(tensor, Kind.OPAQUE, "a reinterpretation of bits", version)
            self.alias(tensor, version)
            return ref
        if not self.holds(tensor):
            return self.source(tensor, Kind.OPAQUE, "an unseen kernel", version)
        return ref_to(tensor, version)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the record has the tensor's present values."""
        version, flat, span = self.version(tensor), flat_view(tensor), _span(tensor)
        if version is None or (flat.dtype, len(flat)) != (version.real.dtype, len(version.real)):
            return False
        return torch.equal(_bits(flat[span].cpu()), _bits(version.real[span]))

    def write(self, tensor: torch.Tensor, op: Op, before: Version | None = None) -> Ref:
        version = self.version(tensor)
        if version is None or version.op is not op:
            flat = flat_view(tensor)
            self._left -= flat.nbytes + len(flat) * _EXTRA_BYTES_PER_ELEMENT
            if self._left < 0:
                raise OverBudgetError
            version = Version(op, flat.to("cpu", copy=True), before)
            self.alias(tensor, version)
        ref = ref_to(tensor, version)
        if not tensor.is_cpu and not torch.equal(_bits(ref.real), _bits(tensor.cpu())):
            op.kind = Kind.OPAQUE  # A device's private memory format.
        return ref


def ref_to(tensor: torch.Tensor, version: Version | None) -> Ref:
    geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return Ref(version, tensor.dtype, *geometry, tensor.is_conj(), tensor.is_neg())


def fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def poison(tensor: torch.Tensor) -> None:
    """A recycled buffer may already hold the right answer, which would hide a kernel's write."""
    if tensor.is_floating_point() or tensor.is_complex():
        flat_view(tensor).fill_(math.nan)


def flat_view(tensor: torch.Tensor) -> torch.Tensor:
    """Of its whole storage."""
    dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
    storage = tensor.untyped_storage()
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(
        storage, 0, (storage.nbytes() // dtype.itemsize,), (1,)
    )


def _span(tensor: torch.Tensor) -> slice:
    start = int(tensor.storage_offset())
    length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    parts = 2 if tensor.is_complex() else 1
    return slice(start * parts, (start + length) * parts if tensor.numel() else 0)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_BITS[tensor.element_size()])
