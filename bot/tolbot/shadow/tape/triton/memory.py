"""Traces loads, stores and atomics. No address is dereferenced: each is looked up in the launch's storages."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tolbot.shadow.tape.trace import Node, NoFloat64Error, Trace
from tolbot.shadow.tape.triton.arguments import Launch
from tolbot.shadow.tape.triton.builder import dtype_of, is_traced, numpy_dtype, to_numpy, unwrap
from tolbot.shadow.tape.triton.products import ProductBuilder
from tolbot.tensors.dtypes import name_of, widened

# Each storage gets an address range of its own, with this many bits. Real addresses lie below the first.
ADDRESS_BITS = 48
ATOMICS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": None,
}


class TiledTensor(NamedTuple):
    """What a tensor descriptor stands for."""

    base: Any
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    padding: float
    rounds_to_tf32: bool = False


class TracingBuilder(ProductBuilder):
    """The complete tracing builder, which adds memory operations on copies of the launch's storages."""

    def __init__(self, call: Launch, storages: Sequence[torch.Tensor], most_work: float) -> None:
        super().__init__(Trace([Node(None) for _ in storages]), call.target, most_work)
        self._real_ranges = [(start, start + flat.nbytes) for start, flat in zip(call.addresses, storages, strict=True)]
        self._dtypes = [storage.dtype for storage in storages]
        self._contents = [widened(storage) for storage in storages]
        # For each storage, a mask of the elements that were stored to.
        self.stored = [torch.zeros(len(storage), dtype=torch.bool) for storage in storages]
        # The latest store, keyed by storage and first element. It lets a running sum be traced through memory.
        self._stores: dict[tuple[int, int], Node] = {}
        # Whether programs share an output through atomics, which makes any sample of them meaningless.
        self.shares_output = False
        self._made_pointers = False

    def _locate(self, pointers: Any, mask: Any, *, loads: bool = False) -> tuple[int, Any]:
        """Returns the index of the storage, and the index in it of each unmasked element.

        Only a load may take integers for the bits of floats.
        """
        self.steer(mask)
        self.spend(mask.data.size)
        addresses, declared = pointers.data[mask.data].astype(np.int64), pointers.get_element_ty()
        if not addresses.size:
            return -1, addresses
        low, high = int(addresses.min()), int(addresses.max())
        storage_index = (low >> ADDRESS_BITS) - 1
        start = (storage_index + 1) << ADDRESS_BITS
        if (
            not 0 <= storage_index < len(self._dtypes)
            or high - start >= len(self._contents[storage_index]) * self._dtypes[storage_index].itemsize
        ):
            how = ", through a table of pointers" if storage_index == -1 and self._made_pointers else ""
            raise NoFloat64Error(f"it accesses memory outside its arguments{how}")
        held, wanted = self._dtypes[storage_index], dtype_of(declared)
        width = (wanted or np.dtype(numpy_dtype(declared))).itemsize
        if held != wanted if held.is_floating_point or (wanted and not loads) else held.itemsize != width:
            raise NoFloat64Error(f"it reads {name_of(held)} memory as {declared}")
        return storage_index, (addresses - start) // held.itemsize

    def _integers(self, storage_index: int, declared: Any) -> Any:
        """Returns an integer storage as a writable numpy array of the declared type."""
        return to_numpy(self._contents[storage_index]).view(numpy_dtype(declared))

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        declared = pointers.get_element_ty()
        storage_index, indices = self._locate(pointers, _as_mask(mask), loads=True)
        active, shape = _as_mask(mask).data, pointers.data.shape
        if not declared.is_floating():
            values = np.full(shape, 0 if other is None else other.data, numpy_dtype(declared))
            values[active] = self._integers(storage_index, declared)[indices] if indices.size else 0
            return TensorHandle(values, declared)
        if other is None or "node" not in other.attr:  # A block pointer pads with zeros or NaN.
            other = self.constant(declared, 0.0 if other is None else other.data.flat[0])
        if not indices.size:
            return self.move(lambda x: x.expand(shape), other)
        element_indices = np.full(shape, indices[0])
        element_indices[active] = indices
        if self._dtypes[storage_index].is_floating_point:
            at, earlier = torch.from_numpy(element_indices), self._stores.get((storage_index, int(indices[0])))
            sources = [self.trace.inputs[storage_index], *filter(None, [earlier])]
            node = self.step(lambda flat, *_: flat.take(at).double(), sources, loads=at, name="load")
            loaded = self.handle(node, self._contents[storage_index].take(at), declared)
        else:
            integers = tl.core.get_int_dtype(declared.primitive_bitwidth, signed=True)
            bits = TensorHandle(self._integers(storage_index, integers)[element_indices], integers)
            loaded = self.create_bitcast(bits, declared)
        return loaded if active.all() else self.create_select(TensorHandle(active, tl.int1), loaded, other)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        declared, (storage_index, indices) = pointers.get_element_ty(), self._locate(pointers, _as_mask(mask))
        if not indices.size:
            return
        active = _as_mask(mask).data
        to_numpy(self.stored[storage_index])[indices] = True
        if not declared.is_floating():
            self._integers(storage_index, declared)[indices] = np.broadcast_to(value.data, active.shape)[active]
        if not is_traced(value):
            return
        at, chosen = torch.from_numpy(indices), None if active.all() else torch.from_numpy(np.array(active))

        def store(flat: torch.Tensor, values: torch.Tensor) -> None:
            flat[at] = (values.reshape(-1) if chosen is None else values.expand(chosen.shape)[chosen]).to(flat.dtype)

        (source, values), target = self.traced(value), self.trace.inputs[storage_index]
        if declared.is_floating():
            store(self._contents[storage_index], values)
        self._stores[storage_index, int(indices[0])] = self.step(store, [target, source], name="store")
        if target not in self.trace.results:
            self.trace.results.append(target)

    def atomic(self, name: str, pointers: Any, value: Any, mask: Any) -> Any:
        """Traces an atomic update and returns the old values. Elements that share an address take turns."""
        self.shares_output, waiting, olds = True, np.array(_as_mask(mask).data), None
        self.steer(mask)
        while True:
            active = np.flatnonzero(waiting)
            turn = TensorHandle(np.zeros(waiting.shape, bool), tl.int1)
            turn.data.flat[active[np.unique(pointers.data.flat[active], return_index=True)[1]]] = True
            old = self.create_masked_load(pointers, turn, None)
            self.create_masked_store(pointers, self.binary_op(old, value, op) if (op := ATOMICS[name]) else value, turn)
            olds = old if olds is None else self.create_select(turn, old, olds)
            waiting &= ~turn.data
            if not waiting.any():
                return olds

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *_: Any) -> Any:
        self.shares_output = True
        old = self.create_masked_load(pointer, TensorHandle(np.ones(pointer.data.shape, bool), tl.int1), None)
        self.create_masked_store(pointer, value, self.binary_op(old, expected, np.equal))
        return old

    def create_int_to_ptr(self, source: Any, to: Any) -> Any:
        """Makes pointers of integers. A real address in one of the storages becomes a synthetic one."""
        self.steer(source)
        self._made_pointers, real = True, source.data.astype(np.uint64)
        addresses = real.copy()
        for index, (start, end) in enumerate(self._real_ranges):
            addresses[(start <= real) & (real < end)] += np.uint64(((index + 1) << ADDRESS_BITS) - start)
        return TensorHandle(addresses, to.scalar)

    def create_make_tensor_descriptor(
        self, base: Any, shape: Any, strides: Any, block_shape: Any, _: bool, padding: Any
    ) -> TiledTensor:
        self.steer(*shape, *strides)
        shape, strides = ([size.data.item() for size in sizes] for sizes in (shape, strides))
        fill = np.nan if padding.name == "PAD_NAN" else 0.0
        return TiledTensor(base, shape, strides, [unwrap(size) for size in block_shape], fill)

    def _tile(self, tensor: TiledTensor, offsets: Sequence[Any]) -> tuple[Any, Any]:
        """Returns the pointers to a descriptor's tile, and their mask. The first offset may be a block of rows."""
        self.steer(*offsets)
        spans = zip(offsets, tensor.block_shape, strict=True)
        axes = np.ix_(*(np.add.outer(offset.data, np.arange(size)).ravel() for offset, size in spans))
        elements = sum(axis * stride for axis, stride in zip(axes, tensor.strides, strict=True))
        inside = reduce(np.logical_and, ((x >= 0) & (x < size) for x, size in zip(axes, tensor.shape, strict=True)))
        return self.create_addptr(tensor.base, TensorHandle(elements, tl.int64)), TensorHandle(inside, tl.int1)

    def create_descriptor_load(self, tensor: TiledTensor, offsets: Sequence[Any], *_: Any) -> Any:
        declared = tensor.base.get_element_ty()
        padding = self.constant(declared, tensor.padding) if declared.is_floating() else None
        tile = self.create_masked_load(*self._tile(tensor, offsets), padding)
        if tensor.rounds_to_tf32 and declared.is_fp32():
            return self.emit(torch.clone, [tile], declared, multiplicands=1, tf32=True)
        return tile

    def create_descriptor_store(self, tensor: TiledTensor, value: Any, offsets: Sequence[Any]) -> None:
        pointers, mask = self._tile(tensor, offsets)
        self.create_masked_store(pointers, value, mask)

    def create_descriptor_gather(self, tensor: TiledTensor, rows: Any, column: Any, _: Any) -> Any:
        return self.create_descriptor_load(tensor, [rows, column])

    def create_descriptor_scatter(self, tensor: TiledTensor, value: Any, rows: Any, column: Any) -> None:
        self.create_descriptor_store(tensor, value, [rows, column])

    def create_descriptor_reduce(self, kind: Any, tensor: TiledTensor, value: Any, offsets: Sequence[Any]) -> None:
        pointers, mask = self._tile(tensor, offsets)
        self.atomic(kind.name.lower(), pointers, value, mask)

    def create_extern_elementwise(self, _library: str, _path: str, symbol: str, *_: Any) -> None:
        raise NoFloat64Error(f"it calls the external function `{symbol}`")

    def create_inline_asm(self, *_: Any) -> None:
        raise NoFloat64Error("it has inline assembly")


def _as_mask(mask: Any) -> Any:
    """Returns a mask as a handle of booleans."""
    if isinstance(mask, np.ndarray):  # A block pointer's mask.
        return TensorHandle(mask, tl.int1)
    return mask if mask.data.dtype == bool else TensorHandle(mask.data.astype(bool), tl.int1, mask.attr)
