"""Buffers the operands of a small check that passes repeatedly, to measure many iterations at once."""

import ctypes
import struct
from collections.abc import Callable, Collection
from typing import Any

import torch

from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.modes import unobserved

_MAX_BYTES = 1 << 14
# Few enough that torch ranks a batch of tiny operands on one thread: idle threads spin, and cost more than the work.
_BATCH_BYTES = 1 << 17
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_IN_NUMPY = {"d": torch.float64, "f": torch.float32, "e": torch.float16}
_MEMORY: Any = ctypes.c_char * _MAX_BYTES
_NUMBER = torch.float64, ()
_pack = struct.Struct("d").pack
DtypeAndShape = tuple[torch.dtype, tuple[int, ...]]
# The dtypes and shapes of both operands, then the bytes of each.
Copy = tuple[tuple[DtypeAndShape, DtypeAndShape], bytes, bytes]


def copy_of(actual: Any, expected: Any) -> Copy | None:
    """Copies the bytes of both operands. Returns None unless both are small, floating-point and on the CPU."""
    with torch._C.DisableTorchFunction():
        first, second = _raw(actual), _raw(expected)
    if first is None or second is None or (first[0][1] != second[0][1] and second[0][1]):
        return None
    return (first[0], second[0]), first[1], second[1]


def all_true(mask: torch.Tensor) -> bool:
    """Returns `mask.all()` at a third of the cost, by reading its bytes.

    The mask must be a new one, over operands that `copy_of` accepted.
    """
    return 0 not in _MEMORY.from_address(mask.data_ptr())[: mask.nbytes]


def _raw(value: Any) -> tuple[DtypeAndShape, bytes] | None:
    kind = type(value)
    if kind in _PLAIN:
        try:
            dtype, shape, size, address = value.dtype, value.shape, value.nbytes, value.data_ptr()
        except RuntimeError:  # It is nested, or has no storage of its own.
            return None
        if not (address and 0 < size <= _MAX_BYTES and value.is_cpu and dtype in _FLOATS):
            return None
        if not value.is_contiguous() or value.is_neg():
            with unobserved():
                return _raw(value.clone(memory_format=torch.contiguous_format))
        return (dtype, shape), _MEMORY.from_address(address)[:size]
    if kind is float:
        return _NUMBER, _pack(value)
    if kind.__module__ == "numpy" and value.dtype.char in _IN_NUMPY and value.dtype.isnative:
        return ((_IN_NUMPY[value.dtype.char], value.shape), value.tobytes()) if 0 < value.nbytes <= _MAX_BYTES else None
    return None


def _stacked(copies: list[Copy]) -> list[torch.Tensor]:
    """Returns the actual and the expected operands of all copies, each stacked along a new first dimension."""
    dtypes_and_shapes, *sides = zip(*copies, strict=True)
    return [
        torch.frombuffer(bytearray().join(side), dtype=dtype).view(len(side), *shape)
        for side, (dtype, shape) in zip(sides, dtypes_and_shapes[0], strict=True)
    ]


class Loop:
    """The passing iterations of one check. It keeps only those that set a maximum, and counts the rest."""

    def __init__(
        self,
        tolerance: Tolerance | None,
        rtols: Collection[float],
        record: Callable[[torch.Tensor, torch.Tensor, int], None],
    ) -> None:
        """Creates a loop whose `tolerance`, if given, replaces the code's.

        `record` is called with each iteration that sets one of the check's statistics, and the number of calls that it
        represents.
        """
        self.tolerance, self._rtols, self._record = tolerance, rtols, record
        self._copies: list[Copy] = []
        self._dropped = self._unranked_bytes = 0

    def add(self, copy: Copy) -> None:
        self._copies.append(copy)
        self._unranked_bytes += len(copy[1]) + 64
        if self._unranked_bytes > _BATCH_BYTES:
            self._drop_all_but_extremes()

    def flush(self) -> None:
        self._drop_all_but_extremes()
        copies, self._copies = self._copies, []
        with unobserved():
            for actual, expected in zip(*_stacked(copies), strict=True) if copies else ():
                dropped, self._dropped = self._dropped, 0
                self._record(actual, expected, 1 + dropped)

    def _drop_all_but_extremes(self) -> None:
        # The list is taken out first, since other threads add to it while torch works.
        copies, self._copies, self._unranked_bytes = self._copies, [], 0
        if not copies:
            return
        with unobserved():
            rows = self._extremes(*(side.double().view(len(side), -1) for side in _stacked(copies)))
        kept, dropped = [copies[row] for row in rows], len(copies) - len(rows)
        self._copies += kept
        self._dropped += dropped

    def _extremes(self, actual: torch.Tensor, expected: torch.Tensor) -> list[int]:
        """Returns the rows with the greatest absolute or relative difference, expected value, or required `atol`."""
        finite = actual.isfinite() & expected.isfinite()
        error, size = (actual - expected).abs().where(finite, 0), expected.abs().where(finite, 0)
        statistics = [error, size, (error / size).nan_to_num(0.0), *(error - rtol * size for rtol in self._rtols)]
        return sorted({int(statistic.amax(1).argmax()) for statistic in statistics})
