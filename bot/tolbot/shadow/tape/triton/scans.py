"""Traces reductions and scans. The interpreter's own versions bypass its builder, and go one element at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tolbot.shadow.tape.trace import NoFloat64Error
from tolbot.shadow.tape.triton.builder import SEMANTIC, Function, is_traced, unwrap
from tolbot.shadow.tape.triton.memory import TracingBuilder

_REDUCTIONS = {"_sum_combine": torch.sum, "_elementwise_max": torch.amax, "_elementwise_min": torch.amin}
_SCANS = {"_sum_combine": torch.cumsum, "_prod_combine": torch.cumprod}
_SEVERAL = (tuple, list, tl.tuple)


class DivergenceError(NoFloat64Error):
    """Raised when the elements of a block take different branches. `taken` is the condition's value for each."""

    def __init__(self, taken: Any) -> None:
        super().__init__("it branches on a block")
        self.taken = taken


class Scans:
    """Traced replacements for `tl.reduce`, `tl.associative_scan`, `tl.map_elementwise`, and flips and sorts."""

    def __init__(self, builder: TracingBuilder, *, interpreted: bool) -> None:
        self._builder, self._interpreted = builder, interpreted

    def reduce(self, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
        blocks, axis = list(input) if isinstance(input, _SEVERAL) else [input], unwrap(axis)
        shape = blocks[0].handle.data.shape
        reduced_axes = range(len(shape)) if axis is None else [axis % len(shape)]
        final = [
            1 if i in reduced_axes else size
            for i, size in enumerate(shape)
            if unwrap(keep_dims) or i not in reduced_axes
        ]
        if axis is None:
            blocks = [self._rearrange(block, lambda x: x.reshape(-1)) for block in blocks]
        along, before = reduced_axes[0], (slice(None),) * reduced_axes[0]
        if len(blocks) == 1 and (function := self._torch_equivalent(combine_fn, _REDUCTIONS, blocks[0])):
            if function is not torch.sum or blocks[0].dtype.primitive_bitwidth > 16:
                reduced = self._single_step(
                    blocks[0], functools.partial(function, dim=along, keepdim=True), along, function is torch.sum
                )
                blocks = [reduced]
            elif self._interpreted and math.prod(shape[along + 1 :]) > 1 and axis is not None:
                # A GPU adds in a tree, as below. numpy adds row after row, and in 16 bits the difference shows.
                rows = (self._select(blocks[0], along, np.array([row])) for row in range(shape[along]))
                blocks = [functools.reduce(combine_fn, rows)]
        while blocks[0].handle.data.shape[along] > 1:
            left = [self._rearrange(block, lambda x: x[(*before, slice(0, None, 2))]) for block in blocks]
            right = [self._rearrange(block, lambda x: x[(*before, slice(1, None, 2))]) for block in blocks]
            blocks = self._each(combine_fn, [*left, *right])
        results = [self._rearrange(block, lambda x: x.reshape(final or [1]), scalar=not final) for block in blocks]
        return tuple(results) if isinstance(input, _SEVERAL) else results[0]

    def scan(self, input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
        blocks = list(input) if isinstance(input, _SEVERAL) else [input]
        shape = blocks[0].handle.data.shape
        along = unwrap(axis) % len(shape)
        blocks = [self.flip(block, along) if unwrap(reverse) else block for block in blocks]
        if len(blocks) == 1 and (function := self._torch_equivalent(combine_fn, _SCANS, blocks[0])):
            blocks = [self._single_step(blocks[0], functools.partial(function, dim=along), along, rounds=True)]
        else:
            for step in range(shape[along].bit_length() - 1):
                blocks = self._scan_round(blocks, combine_fn, along, 1 << step)
        results = [self.flip(block, along) if unwrap(reverse) else block for block in blocks]
        return tuple(results) if isinstance(input, _SEVERAL) else results[0]

    def flip(self, x: Any, dim: Any = None) -> Any:
        """Implements `tl.flip`. Triton's own version works on the bits, as its sort does, and so can't be traced."""
        shape = x.handle.data.shape
        along = (-1 if unwrap(dim) is None else unwrap(dim)) % len(shape)
        return self._select(x, along, np.arange(shape[along])[::-1])

    def sort(self, x: Any, dim: Any = None, descending: Any = False) -> Any:
        if not is_traced(x.handle):
            ordered = self._rearrange(x, np.sort)
            return self.flip(ordered) if unwrap(descending) else ordered
        return self._rearrange(x, lambda values: values.sort(descending=bool(unwrap(descending))).values)

    def topk(self, x: Any, k: int, dim: Any = None, descending: Any = True) -> Any:
        return self._rearrange(self.sort(x, dim, descending), lambda values: values[..., :k])

    def map_elementwise(self, scalar_fn: Any, *args: Any, pack: Any = 1) -> Any:
        if unwrap(pack) != 1:
            raise NoFloat64Error("it calls `tl.map_elementwise` with `pack`")
        shape = np.broadcast_shapes(*(block.handle.data.shape for block in args))
        results = self._each(scalar_fn, [_broadcast(block, shape) for block in args])
        return results[0] if len(results) == 1 else tuple(results)

    def _each(self, function: Any, blocks: Sequence[Any]) -> list[Any]:
        """Applies a function of scalars to blocks of one shape. Where it branches, each side gets its own elements."""
        shape = blocks[0].handle.data.shape
        try:
            result = function(*blocks)
            return [_broadcast(x, shape) for x in (result if isinstance(result, _SEVERAL) else [result])]
        except DivergenceError as divergence:
            taken = divergence.taken.ravel()
        parts = np.flatnonzero(taken), np.flatnonzero(~taken)
        # Blocks are a power of two long, so each side repeats its elements to fill one.
        sides = [
            self._each(function, [self._take(block, np.resize(part, shape)) for block in blocks]) for part in parts
        ]
        places = np.where(taken, taken.cumsum(), (~taken).cumsum()).reshape(shape) - 1
        mask = _block(TensorHandle(taken.reshape(shape), tl.int1), tl.int1)
        return [SEMANTIC.where(mask, *(self._take(x, places) for x in pair)) for pair in zip(*sides, strict=True)]

    def _take(self, block: Any, indices: Any) -> Any:
        """Selects elements of a block by their flat indices."""
        return self._rearrange(block, lambda x: x.reshape(-1)[indices])

    def _scan_round(self, blocks: Sequence[Any], combine_fn: Any, along: int, distance: int) -> list[Any]:
        """Runs one round of a parallel prefix scan, combining each element with the one `distance` before it."""
        shape = blocks[0].handle.data.shape
        indices = np.arange(shape[along]) - distance
        joined = self._each(combine_fn, [*(self._select(block, along, indices.clip(0)) for block in blocks), *blocks])
        far = np.broadcast_to((indices >= 0).reshape(-1, *[1] * (len(shape) - along - 1)), shape)
        mask, select = TensorHandle(far, tl.int1), self._builder.create_select
        return [
            _block(select(mask, new.handle, old.handle), old.dtype) for new, old in zip(joined, blocks, strict=True)
        ]

    def _torch_equivalent(self, combine_fn: Any, known: dict[str, Any], block: Any) -> Any:
        """Returns the torch function for one of Triton's standard combine functions on floats, or else None."""
        name = combine_fn.fn.__name__
        return known.get(name) if getattr(tl.standard, name, None) is combine_fn and block.dtype.is_floating() else None

    def _single_step(self, block: Any, function: functools.partial[Any], along: int, rounds: bool) -> Any:
        """Traces a whole reduction or scan as one step."""
        jitter = self._builder.summing_jitter(block.dtype, block.handle.data.shape[along]) if rounds else 0.0
        traits = {"jitter": jitter, "name": function.func.__name__}
        return _block(self._builder.emit(function, [block.handle], block.dtype, rounds, **traits), block.dtype)

    def _select(self, block: Any, along: int, indices: Any) -> Any:
        """Selects the given indices along one axis of a block."""
        index = (*[slice(None)] * along, indices.tolist())
        return self._rearrange(block, lambda x: x[index])

    def _rearrange(self, block: Any, function: Function, scalar: bool = False) -> Any:
        """Rearranges a block with `function`, which must accept both a numpy array and a tensor."""
        handle = block.handle
        moved = (
            self._builder.move(function, handle)
            if is_traced(handle)
            else TensorHandle(function(handle.data), handle.dtype)
        )
        return tl.tensor(moved, block.dtype) if scalar else _block(moved, block.dtype)


def _broadcast(value: Any, shape: Sequence[int]) -> Any:
    block = SEMANTIC.to_tensor(value)
    return SEMANTIC.broadcast_impl_value(block, _block(TensorHandle(np.zeros(shape, bool), tl.int1), tl.int1))[0]


def _block(handle: Any, dtype: Any) -> Any:
    return tl.tensor(handle, tl.block_type(dtype, list(handle.data.shape)))
