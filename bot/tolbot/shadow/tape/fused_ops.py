"""Puts a whole program on the tape as one step: a Triton launch, or a compiled graph."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from tolbot.shadow.tape import call_site
from tolbot.shadow.tape.ops import Kernel, Kind, Op, Ref, refs_in
from tolbot.shadow.tape.storages import Storages, is_plain
from tolbot.tensors.internals.modes import unobserved

T = TypeVar("T")
# Is given the step, whose argument `inputs` has the written ones as they end up, and the inputs as they began.
MakeKernel = Callable[[Op, Sequence[Any]], Kernel]


class FusedOps:
    def __init__(
        self, mode: TorchDispatchMode, storages: Storages, guarded: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._mode, self._storages, self._guarded = mode, storages, guarded

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes():
            yield

    def attempt(self, work: Callable[[], T]) -> T | None:
        """None where the record is off, as in another thread or an opaque operator, or where the work fails."""
        if self._mode in _get_current_dispatch_mode_stack():
            with unobserved(), self._guarded():
                return work()
        return None

    def record(
        self, call: Callable[[], T], inputs: Sequence[Any], kernel: MakeKernel, writes: Collection[int] | None = None
    ) -> T:
        """`writes` are the inputs that it may write to; by default, all. Any other that changes was scratch space."""
        before = self.attempt(lambda: self._read(inputs, writes))
        if before is None:
            return call()
        with self.paused():
            result = call()
        self.attempt(lambda: self._finish(inputs, before, result, kernel, writes))
        return result

    def _read(self, inputs: Sequence[Any], writes: Collection[int] | None) -> list[Any]:
        refs = [self._storages.read(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        for index, value in enumerate(inputs):
            if isinstance(value, torch.Tensor) and (writes is None or index in writes):
                self._storages.will_change(value)
        return refs

    def _finish(
        self, inputs: Sequence[Any], before: list[Any], result: Any, kernel: MakeKernel, writes: Collection[int] | None
    ) -> None:
        storages, after, kept = self._storages, list(before), set()
        op = storages.new_op(Kind.COMPUTED, "a program")
        op.arguments, op.reads = {"inputs": after}, [ref.version for ref in refs_in(before) if ref.version]
        tensors = [(index, x) for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
        changed = {index for index, tensor in tensors if not storages.is_unchanged(tensor, before[index])}
        for index, tensor in tensors:
            if index in changed and (writes is None or index in writes):
                after[index] = storages.write(tensor, op, before[index].version)
                op.written.append(after[index])
            if index not in changed or after[index] is not before[index]:
                kept.add(tensor.untyped_storage())
        op.returned = [self._fresh(x, op, kept) for x in (result if isinstance(result, list | tuple) else ())]
        op.reduced = storages.reduced(tensor for _, tensor in tensors)
        op.kernel = kernel(op, before)
        op.name = op.kernel.name
        call_site.locate(op)

    def _fresh(self, value: Any, op: Op, kept: Collection[torch.UntypedStorage]) -> Ref | None:
        fresh = isinstance(value, torch.Tensor) and is_plain(value) and value.untyped_storage() not in kept
        return self._storages.write(value, op) if fresh else None
