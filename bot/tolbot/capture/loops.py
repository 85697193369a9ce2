"""Keeps the operands of a small check that passes again and again, to measure many iterations at once."""

import ctypes
import struct
from collections.abc import Callable, Collection
from typing import Any

import torch

from tolbot.model.entries import Tolerance
from tolbot.tensors.internals.modes import unobserved

_MOST_BYTES = 1 << 14
# Few enough that torch ranks a batch of tiny operands on one thread: idle threads spin, and cost more than the work.
_BATCH_BYTES = 1 << 17
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_IN_NUMPY = {"d": torch.float64, "f": torch.float32, "e": torch.float16}
_MEMORY: Any = ctypes.c_char * _MOST_BYTES
_NUMBER = torch.float64, ()
_pack = struct.Struct("d").pack
# A dtype and a shape.
Form = tuple[torch.dtype, tuple[int, ...]]
Copy = tuple[tuple[Form, Form], bytes, bytes]


def copy_of(actual: Any, expected: Any) -> Copy | None:
    """None unless both operands are small, real and on the CPU."""
    with torch._C.DisableTorchFunction():
        first, second = _raw(actual), _raw(expected)
    if first is None or second is None or (first[0][1] != second[0][1] and second[0][1]):
        return None
    return (first[0], second[0]), first[1], second[1]


def all_true(mask: torch.Tensor) -> bool:
    """For a new mask over operands that `copy_of` took. Reading its bytes costs a third of `all()`."""
    return 0 not in _MEMORY.from_address(mask.data_ptr())[: mask.nbytes]


def _raw(value: Any) -> tuple[Form, bytes] | None:
    kind = type(value)
    if kind in _PLAIN:
        try:
            dtype, shape, size, address = value.dtype, value.shape, value.nbytes, value.data_ptr()
        except RuntimeError:  # It is nested, or has no storage of its own.
            return None
        if not (address and 0 < size <= _MOST_BYTES and value.is_cpu and dtype in _FLOATS):
            return None
        if not value.is_contiguous() or value.is_neg():
            with unobserved():
                return _raw(value.clone(memory_format=torch.contiguous_format))
        return (dtype, shape), _MEMORY.from_address(address)[:size]
    if kind is float:
        return _NUMBER, _pack(value)
    if kind.__module__ == "numpy" and value.dtype.char in _IN_NUMPY and value.dtype.isnative:
        return (
            ((_IN_NUMPY[value.dtype.char], value.shape), value.tobytes()) if 0 < value.nbytes <= _MOST_BYTES else None
        )
    return None


def _stacked(copies: list[Copy]) -> list[torch.Tensor]:
    forms, *sides = zip(*copies, strict=True)
    return [
        torch.frombuffer(bytearray().join(side), dtype=dtype).view(len(side), *shape)
        for side, (dtype, shape) in zip(sides, forms[0], strict=True)
    ]


class Loop:
    def __init__(
        self,
        tolerance: Tolerance | None,
        rtols: Collection[float],
        record: Callable[[torch.Tensor, torch.Tensor, int], None],
    ) -> None:
        """`tolerance` replaces the code's, if it is given.

        `record` gets each iteration that sets one of the check's figures, and how many it stands for.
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
        finite = actual.isfinite() & expected.isfinite()
        gap, size = (actual - expected).abs().where(finite, 0), expected.abs().where(finite, 0)
        figures = [gap, size, (gap / size).nan_to_num(0.0), *(gap - rtol * size for rtol in self._rtols)]
        return sorted({int(figure.amax(1).argmax()) for figure in figures})
