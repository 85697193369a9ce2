"""Iterates over large tensors in chunks, so that measuring one needs little memory."""

import ctypes
import hashlib
from collections.abc import Iterator

import torch

# On a CPU a chunk stays in cache; on an accelerator it is large enough to hide the cost of kernel launches.
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 22


def iter_chunks(*tensors: torch.Tensor, offset: int = 0) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Yields `(flat index of the first element, flat chunks)` for tensors of one shape, in index order."""
    first = tensors[0]
    size = _CPU_CHUNK if first.is_cpu else _DEVICE_CHUNK
    if first.numel() <= size:
        if first.numel():
            yield offset, [tensor.reshape(-1) for tensor in tensors]
        return
    row = first.numel() // len(first)
    step = max(size // row, 1)
    for start in range(0, len(first), step):
        parts = [tensor[start] if row > size else tensor[start : start + step] for tensor in tensors]
        yield from iter_chunks(*parts, offset=offset + start * row)


def unravel(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Converts a flat index to an index into `shape`."""
    coordinates = []
    for size in reversed(shape):
        index, rest = divmod(index, size)
        coordinates.append(rest)
    return tuple(reversed(coordinates))


def random_signs(positions: torch.Tensor) -> torch.Tensor:
    """Returns 1 or -1 for each int64 position, by a hash that every machine and release of torch computes alike."""
    mixed = (positions * 0x45D9F3B + 0x3C6EF372) & 0x7FFFFFFF
    for _ in range(2):
        mixed = ((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & 0x7FFFFFFF
    return (mixed >> 30) * 2 - 1


def digest(tensor: torch.Tensor) -> str:
    """Returns a hash of the tensor's dtype, shape and every bit of its values."""
    state = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for _, (chunk,) in iter_chunks(tensor):
        data = chunk.cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        state.update((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return state.hexdigest()[:16]
