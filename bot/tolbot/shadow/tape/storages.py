"""Tracks the contents of storages, and detects writes that no operator made."""

import gc
import math
from bisect import bisect_left
from collections.abc import Iterable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tolbot.devices.base import Device
from tolbot.shadow.tape.budget import Budget
from tolbot.shadow.tape.copy_on_write import CopyOnWrite
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version
from tolbot.shadow.tape.tf32 import ReducedPrecision

# An estimate for the Python objects that represent one operator, on the tape and in its analysis.
_BYTES_PER_OPERATOR = 4000
# An uninitialised floating-point storage of this many bytes is not copied.
_MIN_BLANK_BYTES = 1 << 20
# Smaller integers are taken for sizes and indices.
_LOWEST_ADDRESS = 1 << 22
REINTERPRETED = "a reinterpretation of bits"
DEVICE_GRAPH = "a CUDA or NPU graph"
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Storages made before the test now running: at import, or by an earlier test into a cache.
_preexisting: set[StorageWeakRef] = set()


def note_existing_tensors() -> None:
    """Remembers the storages that exist now, so that they count as input data and not as unseen kernels' results."""
    gc.unfreeze()  # Frozen objects are not listed.
    things = gc.get_objects()
    gc.freeze()
    _forget_freed()
    for thing in things:
        if type(thing) in (torch.Tensor, torch.nn.Parameter) and is_plain(thing):
            _preexisting.add(_key(thing))


def _forget_freed() -> None:
    _preexisting.difference_update([storage for storage in _preexisting if storage.expired()])


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    """Returns a weak reference in C++. Python's dies on torch 2.9 once a collected cycle has held the storage."""
    return StorageWeakRef(tensor.untyped_storage())


def is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether this is an ordinary strided tensor whose values lie in its own storage."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return False
    dispatches = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not dispatches and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


class Storages:
    """The tape's list of operators, and the current version of each storage."""

    def __init__(self, device: Device, budget: Budget, *, borrows: bool) -> None:
        self._device = device
        self.ops: list[Op] = []
        self.budget, self.borrowed = budget, CopyOnWrite(budget, allowed=borrows)
        self._current: dict[StorageWeakRef, Version] = {}
        # Grows whenever a device graph runs or is captured.
        self.device_graphs = 0

    def close(self) -> None:
        """Marks this test's surviving storages as input data for later tests."""
        _preexisting.update(self._current)
        _forget_freed()

    def note_device_graph(self) -> None:
        """Notes that a device graph may have written anywhere. Tensors older than the test are no longer input data.

        One of them may be the graph's output, and already hold the same result from an earlier replay.
        """
        if not self.device_graphs:
            for storage, version in list(self._current.items()):
                if version.op.kind is Kind.DATA and storage in _preexisting:
                    del self._current[storage]
        self.device_graphs += 1

    def new_op(self, kind: Kind, name: str) -> Op:
        self.budget.spend(_BYTES_PER_OPERATOR)
        self.ops.append(Op(len(self.ops), kind, name))
        return self.ops[-1]

    def reduced_precision(self, tensors: Iterable[torch.Tensor]) -> ReducedPrecision:
        """Returns what the current flags let a kernel truncate to TF32 or HF32 when it works on these tensors."""
        if not any(t.dtype == torch.float32 and t.device.type == self._device.name for t in tensors):
            return ReducedPrecision()
        matrix, convolution = self._device.reduced_precision()
        return ReducedPrecision(matrix, convolution, matrix and self._device.spec.reduces_vectors)

    def version(self, tensor: torch.Tensor) -> Version | None:
        """Returns the current version of the tensor's storage, or None if it is not on the tape."""
        return self._current.get(_key(tensor))

    def pointed_to(self, table: torch.Tensor) -> list[torch.Tensor]:
        """Returns a flat view of each taped storage that a value in this table of addresses points into."""
        addresses = sorted(value for value in table.tolist() if value >= _LOWEST_ADDRESS)
        found = []
        for key, version in self._current.items() if addresses else ():
            if (storage := torch.UntypedStorage._new_with_weak_ptr(key.cdata)) is None:
                continue
            start = storage.data_ptr()
            if bisect_left(addresses, start) < bisect_left(addresses, start + storage.nbytes()):
                found.append(flat_view(torch.empty(0, device=storage.device).set_(storage), version.dtype))
        return found

    def alias(self, tensor: torch.Tensor, version: Version) -> None:
        """Makes an existing version the current one of the tensor's storage, which has the same contents."""
        self._note_read(ref_to(flat_view(tensor), version))
        self._current[_key(tensor)] = version

    def add_source(self, tensor: torch.Tensor, kind: Kind, name: str, before: Version | None = None) -> Ref:
        """Tapes the tensor's contents as the output of a new op that has no kernel, such as input data."""
        op = self.new_op(kind, name)
        op.reads = [before] if before else []
        ref = self.write(tensor, op)
        op.returned = [ref]
        return ref

    def read(self, tensor: torch.Tensor) -> Ref:
        """Returns a `Ref` to the tensor's current values, taping them as a source if no operator explains them."""
        version = self.version(tensor)
        if version is None:
            older = (_key(tensor) in _preexisting and not self.device_graphs) or not tensor.numel()
            ref = self.add_source(tensor, Kind.DATA, "data") if older else self._unseen_write(tensor, None)
        elif _storage_dtype(tensor) != version.dtype:
            version = self.read(flat_view(tensor, version.dtype)).version  # An unseen kernel may have written to it.
            assert version
            ref = self.add_source(tensor, Kind.OPAQUE, REINTERPRETED, version)
            self.alias(tensor, version)
        elif not self.is_up_to_date(tensor):
            self._note_read(ref_to(flat_view(tensor), version))
            ref = self._unseen_write(tensor, version)
        else:
            ref = ref_to(tensor, version)
        self._note_read(ref)
        return ref

    def _unseen_write(self, tensor: torch.Tensor, before: Version | None) -> Ref:
        """Tapes the tensor's contents as written by a kernel that bypassed the dispatcher."""
        ref = self.add_source(tensor, Kind.OPAQUE, DEVICE_GRAPH if self.device_graphs else "an unseen kernel", before)
        self.ops[-1].reduced_precision = self.reduced_precision([tensor])
        return ref

    def is_up_to_date(self, tensor: torch.Tensor) -> bool:
        """Returns whether the tape has the tensor's current values. Borrowed data is verified later, and once."""
        version = self.version(tensor)
        if version is None or not _matches_version(tensor, version):
            return False
        return self.borrowed.is_borrowed_from(version, tensor) or torch.equal(
            _bits(tensor.cpu()), _bits(ref_to(tensor, version).real)
        )

    def is_unchanged(self, tensor: torch.Tensor, read: Ref) -> bool:
        """Returns whether the tensor still has the values of `read`, even if it views its storage as another dtype."""
        version = self.version(tensor)
        if version and _storage_dtype(tensor) != version.dtype:
            return torch.equal(_bits(tensor.cpu()), _bits(read.real))
        return self.is_up_to_date(tensor)

    def will_change(self, tensor: torch.Tensor) -> None:
        """Stops borrowing the tensor's storage. Call it before a write."""
        if (version := self.version(tensor)) and self.borrowed.is_borrowed_from(version, tensor):
            self.borrowed.stop_borrowing(version)

    def write(self, tensor: torch.Tensor, op: Op, before: Version | None = None) -> Ref:
        """Tapes the tensor as an output of `op` and returns its `Ref`. `before` is the version that it modified."""
        version = self.version(tensor)
        if version is None or version.op is not op:
            small = before is not None and _matches_version(tensor, before) and ref_to(tensor, before).is_small_view
            version = self._patched_version(before, op) if before and small else self._full_version(tensor, op, before)
            self._current[_key(tensor)] = version
            if small:
                self._patch(tensor, version)
        elif version.patches:
            self._patch(tensor, version)
        ref = ref_to(tensor, version)
        op.device = op.device if tensor.is_cpu else tensor.device.type
        if not tensor.is_cpu and op.kind is not Kind.EMPTY and not torch.equal(_bits(ref.real), _bits(tensor.cpu())):
            # The device has a private memory format, so put the tape's copy in the usual element order.
            self.will_change(tensor)
            version.real[ref.view(torch.arange(version.length, device="cpu"))] = tensor.cpu()
        return ref

    def _full_version(self, tensor: torch.Tensor, op: Op, before: Version | None) -> Version:
        """Returns a version of the whole storage: borrowed, copied, or left blank if large and uninitialised."""
        flat = flat_view(tensor)
        version = Version(op, flat.dtype, len(flat), None, before)
        is_source = op.kind is Kind.DATA or (op.kind is Kind.OPAQUE and not op.kernel and not op.reads)
        moved = op.traits.moves and bool(op.reads) and all(source in self.borrowed for source in op.reads)
        if (is_source or moved) and self.borrowed.can_borrow(flat):
            self.borrowed.borrow(version, flat)
        elif not (op.kind is Kind.EMPTY and flat.is_floating_point() and flat.nbytes >= _MIN_BLANK_BYTES):
            self.budget.spend(flat.nbytes)
            version.stored = flat.to("cpu", copy=True)
        return version

    def _patched_version(self, before: Version, op: Op) -> Version:
        """Returns the version for a small write on top of `before`, taking over its buffer if possible.

        A loop that fills a buffer a row at a time thus shares one copy of it.
        """
        if before.patches and not before.pinned and before.stored is not None:
            flat, before.stored = before.stored, None
        else:
            self.budget.spend(before.length * before.dtype.itemsize)
            flat = before.real.clone()
        return Version.of(op, flat, before)

    def _patch(self, tensor: torch.Tensor, version: Version) -> None:
        """Saves the tensor's values as a patch of the version, and applies it to the version's buffer."""
        ref = ref_to(tensor, version)
        self.budget.spend(tensor.nbytes)
        version.saved_views[ref.geometry] = tensor.to("cpu", copy=True)
        version.patches.append(ref)
        ref.view(version.real).copy_(ref.real)

    def _note_read(self, ref: Ref) -> None:
        """Marks a version as read. If it has patches, saves the small view that was read, or else pins its buffer."""
        assert ref.version
        version = ref.version
        version.is_read = True
        if version.patches and not version.pinned and ref.geometry not in version.saved_views:
            if ref.is_small_view:
                version.saved_views[ref.geometry] = ref.real.clone()
                self.budget.spend(ref.real.nbytes)
            else:
                version.pinned = True


def ref_to(tensor: torch.Tensor, version: Version | None) -> Ref:
    geometry = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return Ref(version, tensor.dtype, *geometry, tensor.is_conj(), tensor.is_neg())


def fills_storage(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor covers its whole storage, with no broadcast dimension."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def poison(tensor: torch.Tensor) -> None:
    """Fills an uninitialised floating-point tensor's storage with NaN.

    A recycled buffer may already hold the right answer, which would hide a kernel's write.
    """
    if tensor.is_floating_point() or tensor.is_complex():
        flat_view(tensor).fill_(math.nan)


def flat_view(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns a 1-D view of the tensor's whole storage, as `dtype` or else with complex numbers as pairs of reals."""
    dtype, storage = dtype or _storage_dtype(tensor), tensor.untyped_storage()
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(
        storage, 0, (storage.nbytes() // dtype.itemsize,), (1,)
    )


def _storage_dtype(tensor: torch.Tensor) -> torch.dtype:
    return tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype


def _matches_version(tensor: torch.Tensor, version: Version) -> bool:
    """Returns whether the tensor's storage has the version's dtype and length."""
    dtype = _storage_dtype(tensor)
    return (dtype, tensor.untyped_storage().nbytes() // dtype.itemsize) == (version.dtype, version.length)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGER_DTYPES[tensor.element_size()])
