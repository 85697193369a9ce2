"""Records a Triton launch or a compiled graph on the tape as a single operator."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from tolbot.shadow.tape import call_site
from tolbot.shadow.tape.ops import Kernel, Kind, Op, Ref, refs_in
from tolbot.shadow.tape.storages import Storages, is_plain
from tolbot.tensors.internals.graph_capture import is_capturing
from tolbot.tensors.internals.modes import unobserved

T = TypeVar("T")
# Builds the kernel from the op and the inputs as they were before the call. In the op's `inputs` argument, the written
# inputs already refer to their new versions.
MakeKernel = Callable[[Op, Sequence[Any]], Kernel]


class FusedOps:
    """The part of the recorder that the hooks on Triton and Inductor call."""

    def __init__(
        self, mode: TorchDispatchMode, storages: Storages, guarded: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._mode, self.storages, self._guarded = mode, storages, guarded

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Disables all dispatch modes, so that the operators run inside are not taped."""
        with _disable_current_modes():
            yield

    def run_guarded(self, work: Callable[[], T]) -> T | None:
        """Returns the result of `work`, which runs without being taped.

        Returns None if it fails, or if the recorder is inactive, as it is in another thread, inside an opaque
        operator, and while a stream captures.
        """
        if self._mode in _get_current_dispatch_mode_stack() and not is_capturing():
            with unobserved(), self._guarded():
                return work()
        return None

    def record(
        self, call: Callable[[], T], inputs: Sequence[Any], kernel: MakeKernel, writes: Collection[int] | None = None
    ) -> T:
        """Runs `call`, tapes it as one operator, and returns its result.

        `writes` holds the indices of the inputs that it may write to (by default, all). Any other input that changes is
        taken for scratch space.
        """
        before = self.run_guarded(lambda: self._read(inputs, writes))
        if before is None:
            return call()
        with self.paused():
            result = call()
        self.run_guarded(lambda: self._finish(inputs, before, result, kernel, writes))
        return result

    def _read(self, inputs: Sequence[Any], writes: Collection[int] | None) -> list[Any]:
        """Returns the inputs with a `Ref` for each tensor, and copies any borrowed data that may be overwritten."""
        refs = [self.storages.read(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        for index, value in enumerate(inputs):
            if isinstance(value, torch.Tensor) and (writes is None or index in writes):
                self.storages.will_change(value)
        return refs

    def _finish(
        self, inputs: Sequence[Any], before: list[Any], result: Any, kernel: MakeKernel, writes: Collection[int] | None
    ) -> None:
        """Adds the finished call to the tape. It finds the written inputs by comparing their contents."""
        storages, after, input_storages = self.storages, list(before), set()
        op = storages.new_op(Kind.COMPUTED, "a fused operator")
        op.arguments, op.reads = {"inputs": after}, [ref.version for ref in refs_in(before) if ref.version]
        tensors = [(index, x) for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
        changed = {index for index, tensor in tensors if not storages.is_unchanged(tensor, before[index])}
        for index, tensor in tensors:
            if index in changed and (writes is None or index in writes):
                after[index] = storages.write(tensor, op, before[index].version)
                op.written.append(after[index])
            if index not in changed or after[index] is not before[index]:
                input_storages.add(tensor.untyped_storage())
        op.returned = [
            self._write_result(x, op, input_storages) for x in (result if isinstance(result, list | tuple) else ())
        ]
        op.reduced_precision = storages.reduced_precision(tensor for _, tensor in tensors)
        op.kernel = kernel(op, before)
        op.name = op.kernel.name
        call_site.locate(op)

    def _write_result(self, value: Any, op: Op, input_storages: Collection[torch.UntypedStorage]) -> Ref | None:
        """Tapes a returned tensor as an output of `op`. Returns None for a non-tensor or a view of an input."""
        fresh = isinstance(value, torch.Tensor) and is_plain(value) and value.untyped_storage() not in input_storages
        return self.storages.write(value, op) if fresh else None
