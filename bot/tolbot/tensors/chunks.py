"""Walks large tensors in pieces, so that measuring one needs little memory."""

import ctypes
import hashlib
from collections.abc import Iterator

import torch

# On a CPU a piece stays in cache; on an accelerator it is large enough to hide the launches.
_CPU_PIECE = 1 << 17
_DEVICE_PIECE = 1 << 22


def pieces(*tensors: torch.Tensor, offset: int = 0) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Flat pieces of tensors of one shape, in index order, each with the flat index of its first element."""
    first = tensors[0]
    size = _CPU_PIECE if first.is_cpu else _DEVICE_PIECE
    if first.numel() <= size:
        if first.numel():
            yield offset, [tensor.reshape(-1) for tensor in tensors]
        return
    row = first.numel() // len(first)
    step = max(size // row, 1)
    for start in range(0, len(first), step):
        parts = [tensor[start] if row > size else tensor[start : start + step] for tensor in tensors]
        yield from pieces(*parts, offset=offset + start * row)


def unravel(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    place = []
    for size in reversed(shape):
        index, rest = divmod(index, size)
        place.append(rest)
    return tuple(reversed(place))


def digest(tensor: torch.Tensor) -> str:
    """A hash of the dtype, the shape and every bit."""
    state = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for _, (piece,) in pieces(tensor):
        data = piece.cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        state.update((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return state.hexdigest()[:16]
