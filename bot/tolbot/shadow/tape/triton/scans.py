"""Reductions and scans while a launch is traced. The interpreter's own bypass its back end, an element at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tolbot.shadow.tape.triton.builder import is_traced
from tolbot.shadow.tape.triton.memory import Builder

Function = Callable[..., Any]
_REDUCTIONS = {"_sum_combine": torch.sum, "_elementwise_max": torch.amax, "_elementwise_min": torch.amin}
_SCANS = {"_sum_combine": torch.cumsum, "_prod_combine": torch.cumprod}


class Scans:
    def __init__(self, builder: Builder, *, interpreted: bool) -> None:
        self._builder, self._interpreted = builder, interpreted

    def reduce(self, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
        blocks, axis = list(input) if isinstance(input, tuple) else [input], _plain(axis)
        shape = blocks[0].handle.data.shape
        gone = range(len(shape)) if axis is None else [axis % len(shape)]
        final = [1 if i in gone else size for i, size in enumerate(shape) if _plain(keep_dims) or i not in gone]
        if axis is None:
            blocks = [self._moved(block, lambda x: x.reshape(-1)) for block in blocks]
        along, before = gone[0], (slice(None),) * gone[0]
        if len(blocks) == 1 and (function := self._built_in(combine_fn, _REDUCTIONS, blocks[0])):
            if function is not torch.sum or blocks[0].dtype.primitive_bitwidth > 16:
                reduced = self._whole(
                    blocks[0], lambda x: function(x, along, keepdim=True), along, function is torch.sum
                )
                blocks = [reduced]
            elif self._interpreted and math.prod(shape[along + 1 :]) > 1 and axis is not None:
                # A GPU adds in a tree, as below. numpy adds row after row, and in 16 bits that shows.
                rows = (self._taken(blocks[0], along, np.array([row])) for row in range(shape[along]))
                blocks = [functools.reduce(combine_fn, rows)]
        while blocks[0].handle.data.shape[along] > 1:
            left = [self._moved(block, lambda x: x[(*before, slice(0, None, 2))]) for block in blocks]
            right = [self._moved(block, lambda x: x[(*before, slice(1, None, 2))]) for block in blocks]
            blocks = _combined(combine_fn, left, right)
        results = [self._moved(block, lambda x: x.reshape(final or [1]), scalar=not final) for block in blocks]
        return tuple(results) if isinstance(input, tuple) else results[0]

    def scan(self, input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
        blocks = list(input) if isinstance(input, tuple) else [input]
        shape = blocks[0].handle.data.shape
        along = _plain(axis) % len(shape)
        blocks = [self.flip(block, along) if _plain(reverse) else block for block in blocks]
        if len(blocks) == 1 and (function := self._built_in(combine_fn, _SCANS, blocks[0])):
            blocks = [self._whole(blocks[0], lambda x: function(x, along), along, rounds=True)]
        else:
            for step in range(shape[along].bit_length() - 1):
                blocks = self._doubled(blocks, combine_fn, along, 1 << step)
        results = [self.flip(block, along) if _plain(reverse) else block for block in blocks]
        return tuple(results) if isinstance(input, tuple) else results[0]

    def flip(self, x: Any, dim: Any = None) -> Any:
        """Triton's own works on the bits, as its sort does."""
        shape = x.handle.data.shape
        along = (-1 if _plain(dim) is None else _plain(dim)) % len(shape)
        return self._taken(x, along, np.arange(shape[along])[::-1])

    def sort(self, x: Any, dim: Any = None, descending: Any = False) -> Any:
        if not is_traced(x.handle):
            ordered = self._moved(x, np.sort)
            return self.flip(ordered) if _plain(descending) else ordered
        return self._moved(x, lambda values: values.sort(descending=bool(_plain(descending))).values)

    def _doubled(self, blocks: Sequence[Any], combine_fn: Any, along: int, distance: int) -> list[Any]:
        shape = blocks[0].handle.data.shape
        places = np.arange(shape[along]) - distance
        joined = _combined(combine_fn, [self._taken(block, along, places.clip(0)) for block in blocks], blocks)
        far = np.broadcast_to((places >= 0).reshape(-1, *[1] * (len(shape) - along - 1)), shape)
        mask, select = TensorHandle(far, tl.int1), self._builder.create_select
        return [
            _block(select(mask, new.handle, old.handle), old.dtype) for new, old in zip(joined, blocks, strict=True)
        ]

    def _built_in(self, combine_fn: Any, known: dict[str, Any], block: Any) -> Any:
        name = combine_fn.fn.__name__
        return known.get(name) if getattr(tl.standard, name, None) is combine_fn and block.dtype.is_floating() else None

    def _whole(self, block: Any, function: Function, along: int, rounds: bool) -> Any:
        jitter = self._builder.summing_jitter(block.dtype, block.handle.data.shape[along]) if rounds else 0.0
        return _block(self._builder.emit(function, [block.handle], block.dtype, rounds, jitter=jitter), block.dtype)

    def _taken(self, block: Any, along: int, places: Any) -> Any:
        index = (*[slice(None)] * along, places.tolist())
        return self._moved(block, lambda x: x[index])

    def _moved(self, block: Any, function: Function, scalar: bool = False) -> Any:
        """`function` takes an array or a tensor."""
        handle = block.handle
        moved = (
            self._builder.move(function, handle)
            if is_traced(handle)
            else TensorHandle(function(handle.data), handle.dtype)
        )
        return tl.tensor(moved, block.dtype) if scalar else _block(moved, block.dtype)


def _combined(combine_fn: Any, left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
    result = combine_fn(*left, *right)
    return list(result) if isinstance(result, tuple | tl.tuple) else [result]


def _block(handle: Any, dtype: Any) -> Any:
    return tl.tensor(handle, tl.block_type(dtype, list(handle.data.shape)))


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value
