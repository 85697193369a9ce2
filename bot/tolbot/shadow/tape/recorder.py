"""A dispatch mode that runs each operator as usual, and records it on the tape."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

from tolbot.capture.hooks import ast_rewrite
from tolbot.capture.sites.syntax import Position
from tolbot.devices.base import Device
from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.tape import call_site, compiled, device_graphs, imported_values, schemas
from tolbot.shadow.tape.budget import Budget, OverBudgetError
from tolbot.shadow.tape.copy_on_write import BorrowedDataChangedError
from tolbot.shadow.tape.exported_integers import INTEGER_EXPORTS, ExportedIntegers
from tolbot.shadow.tape.exported_values import ExportedValues
from tolbot.shadow.tape.fused_ops import FusedOps
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, map_arguments, refs_in
from tolbot.shadow.tape.ranks import collective_recorder
from tolbot.shadow.tape.ranks.exchange import TapeExchange
from tolbot.shadow.tape.storages import Storages, fills_storage, flat_view, is_plain, poison, ref_to
from tolbot.shadow.tape.subtractions import Subtractions
from tolbot.shadow.tape.triton import launches
from tolbot.tensors.conversion import is_numeric
from tolbot.tensors.dtypes import literal_precision
from tolbot.tensors.integers import is_discrete
from tolbot.tensors.internals.graph_capture import is_capturing
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.internals.monkeypatch import never_compiled

OUT_OF_MEMORY = because(Reason.OUT_OF_MEMORY, "the test's values need more memory than `diagnose-memory` allows")
# After this failure the test is recorded again, copying all data instead of borrowing it.
BORROWED_DATA_CHANGED = because(Reason.REPLAY_FAILED, "a kernel changed data that tolbot had not copied")
# The tensor methods that export values from torch. Saving and pickling export the whole storage.
_EXPORT_METHODS = ("numpy", "tolist", "item", "__float__", "__complex__", "__dlpack__", "__reduce_ex__")


class TapeRecorder(TorchDispatchMode):
    """Records one test's operators, exported values and subtractions while `running()` is entered."""

    supports_higher_order_operators = True

    def __init__(self, device: Device, budget: float, *, borrows: bool = True, ranks: Path | None = None) -> None:
        """Creates an empty tape that may use `budget` bytes, and that copies even large data unless it `borrows`.

        In a child process of the test, `ranks` is the folder that the children share.
        """
        TorchDispatchMode.__init__(self)
        self.storages = Storages(device, Budget(budget), borrows=borrows)
        # Why the tape cannot be used, if recording has failed.
        self.failure: Verdict | None = None
        self.exported, self.subtractions = ExportedValues(), Subtractions()
        # Set before `running()` if the integers that leave torch are to be followed too.
        self.integers: ExportedIntegers | None = None
        # Scalars that were read from tensors, also by PyTorch's own code. One may come back as an argument.
        self.numbers: dict[float | complex, Ref] = {}
        # The test has started processes or talked to other ranks, so what it loads from now on may be their result.
        self.has_children = False
        self._device = device
        self._node_makers: dict[int, Op] = {}
        self._exchange = TapeExchange(self.storages, ranks) if ranks else None
        self._collectives = collective_recorder.CollectiveRecorder(self.storages, self._exchange)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Returns True, since otherwise the mode would switch `torch.compile` off and hide a miscompile."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, since `never_compiled` does the same without importing the compiler, which takes seconds."""
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enters the mode, and hooks exports, subtractions in test code, Triton launches and graphs."""
        with ExitStack() as stack:
            stack.callback(self.storages.close)
            for name in (*_EXPORT_METHODS, "__int__") if self.integers else _EXPORT_METHODS:
                stack.enter_context(patch.object(torch.Tensor, name, self._export_hook(name)))
            ast_rewrite.listen_to_operands(stack, self._operand_listener())
            fused_ops = FusedOps(self, self.storages, self._guarded)
            launches.install(fused_ops, stack)
            compiled.install(fused_ops, stack)
            device_graphs.install(fused_ops, stack)
            stack.enter_context(self)
            yield

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.failure or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if is_capturing():
            self.storages.note_device_graph()
            return func(*args, **kwargs)
        if any(map(_wraps_tensors, types)):
            return NotImplemented  # The subclass then dispatches on its inner tensors, and that is recorded.
        if not types and schemas.is_composite(func, self._device.spec.dispatch_key):
            with self:  # In inference mode, composite operators arrive without being decomposed.
                return func._op_dk(schemas.COMPOSITE, *args, **kwargs)
        if not types and (equivalent := schemas.EQUIVALENTS.get(func._schema.name)):
            with self:
                return equivalent(*args, **kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        finish: Callable[[Any], None] | None = None
        with self._guarded():
            finish = self._begin(func, given)
        if not types and (key := schemas.python_kernel_key(func, self._device.spec.dispatch_key, given)):
            ops_before, graphs_before = len(self.storages.ops), self.storages.device_graphs
            with self:  # A custom operator often only wraps a Triton launch.
                result = func._op_dk(key, *args, **kwargs)
            with self._guarded():
                # Taped as one opaque kernel, a graph's result could pass for rounding.
                if self.storages.device_graphs > graphs_before or self._saw_all(ops_before, [result, given]):
                    finish = None
        else:
            result = func(*args, **kwargs)
        if finish:
            with self._guarded():
                finish(result)
        return result

    def prepare_for_analysis(self) -> None:
        """Verifies borrowed data and merges the other ranks' tapes. Call it before the tape is analysed."""
        with unobserved(), self._guarded():
            self.storages.borrowed.verify()
            if self._exchange:
                self._exchange.join()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Stores any exception in `failure`, since a fault in recording must not fail the test."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except OverBudgetError:
            self.failure = OUT_OF_MEMORY
        except BorrowedDataChangedError:
            self.failure = BORROWED_DATA_CHANGED
        except Exception as error:
            why = f"its operators could not be recorded ({type(error).__name__}: {str(error)[:120]})"
            self.failure = because(Reason.REPLAY_FAILED, why)

    def _saw_all(self, since: int, values: Any) -> bool:
        """Returns whether the operators taped from index `since` on, none of them opaque, explain these tensors."""
        tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
        opaque = any(op.kind is Kind.OPAQUE for op in self.storages.ops[since:])
        return not opaque and all(is_plain(tensor) and self.storages.is_up_to_date(tensor) for tensor in tensors)

    def _begin(self, func: Any, given: dict[str, Any]) -> Callable[[Any], None] | None:
        """Tapes the inputs before an operator runs. Returns the function that tapes its result, if one is needed."""
        name = schemas.base_name(func)
        if func.namespace in collective_recorder.NAMESPACES:
            self.has_children = True
            return self._collectives.begin(func, given)
        if name == "copy" and self.has_children and self._collectives.is_repeated_copy(given["self"], given["src"]):
            return None
        if name in schemas.EMPTY:
            return self._note_empty
        if name in ("lift_fresh", "set"):
            return lambda result: self._note_new_data(name, result)
        if name == "resize" and is_plain(given["self"]) and not given["self"].untyped_storage().nbytes():
            return self._note_empty
        if name == "_local_scalar_dense":
            return lambda result: self._note_number(given["self"], result)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return None
        if name == "copy" and (version := self._copied_storage(given["self"], given["src"])):
            return lambda result: self.storages.alias(result, version)
        if name == "clone" and (borrowed := self._cloned_borrowed_version(given)):
            return lambda result: self.storages.alias(result, borrowed)
        return self._begin_operator(func, name, given)

    def _begin_operator(self, func: Any, name: str, given: dict[str, Any]) -> Callable[[Any], None]:
        """Does the work of `_begin` for an ordinary operator, which gets an `Op` of its own."""
        written = schemas.written_names(func, given)
        outs = {argument.name for argument in func._schema.arguments if argument.is_out}
        tensors = [leaf for leaf in tree_leaves(list(given.values())) if isinstance(leaf, torch.Tensor)]

        def read(key: str, value: Any) -> Any:
            if type(value) is float and value in self.numbers and float(f"{value:.3g}") != value:
                return replace(self.numbers[value], number=True)
            if not isinstance(value, torch.Tensor) or not is_plain(value):
                return None if isinstance(value, torch.Tensor) else value
            overwritten = key in outs or (key == "self" and key in written and name in schemas.OVERWRITE)
            unread = (overwritten and fills_storage(value)) or (key == "self" and name in schemas.SHAPE_ONLY)
            return ref_to(value, None) if unread else self.storages.read(value)

        arguments = map_arguments(read, given)
        for tensor in tree_leaves([given[key] for key in written]):
            if isinstance(tensor, torch.Tensor) and is_plain(tensor):
                self.storages.will_change(tensor)
        kind = Kind.DATA if schemas.is_random(func) else Kind.COMPUTED
        if func.namespace not in ("aten", "prims") or not all(map(is_plain, tensors)):
            kind = Kind.OPAQUE
        kernel = AtenKernel(func, given)
        input_storages = {tensor.untyped_storage() for tensor in tensors if is_plain(tensor)}

        def finish(result: Any) -> None:
            if given.get("non_blocking") and torch.accelerator.is_available():
                torch.accelerator.synchronize()
            op = self.storages.new_op(kind, name if func.namespace == "aten" else str(func.overloadpacket))
            op.kernel, op.arguments = kernel, arguments
            kernel.save_from_real_call(given, result)
            op.reads = [ref.version for ref in refs_in(arguments.values()) if ref.version]
            if kind is Kind.DATA and not written:
                op.reads = []
            for key in written:
                arguments[key] = self._write(op, given[key], arguments[key])
            results = (t for t in tree_leaves(result) if t is None or isinstance(t, torch.Tensor))
            op.returned = [
                self.storages.write(t, op)
                if t is not None and is_plain(t) and t.untyped_storage() not in input_storages
                else None
                for t in results
            ]
            self._note_context(op, tensors)

        return finish

    def _write(self, op: Op, value: Any, before: Any) -> Any:
        """Tapes a write to an argument, or to each tensor of a list, and returns the new `Ref`s in its shape."""
        if isinstance(value, list | tuple):
            return [self._write(op, *pair) for pair in zip(value, before, strict=True)]
        if before is None:
            return None
        op.written.append(self.storages.write(value, op, before.version))
        return op.written[-1]

    def _note_context(self, op: Op, tensors: list[torch.Tensor]) -> None:
        """Stores the call site, the autocast state and the TF32 or HF32 flags on `op`."""
        call_site.locate(op)
        call_site.link_to_forward(op, self._node_makers)
        op.autocast = op.traits.casts and call_site.under_autocast(tensors[0].device.type)
        if op.traits.matmul_kind or op.kind is Kind.OPAQUE:
            op.reduced_precision = self.storages.reduced_precision(tensors if op.kind is Kind.OPAQUE else tensors[:1])
            op.tf32 = op.reduced_precision.truncates(op.traits.matmul_kind)

    def _note_empty(self, tensor: torch.Tensor) -> None:
        if is_plain(tensor):
            poison(tensor)
            self._locate(self.storages.add_source(tensor, Kind.EMPTY, "empty"))

    def _note_new_data(self, name: str, tensor: torch.Tensor) -> None:
        """Tapes a tensor made from outside data, and links it to its origin if it has one.

        `torch.tensor` and `from_numpy` announce their result with `lift_fresh`, and `torch.load` with `set_`.
        """
        if not is_plain(tensor) or self.storages.version(tensor):
            return
        external_memory = not tensor.untyped_storage().resizable()
        from_outside = name == "lift_fresh" and (
            external_memory or (bool(self.exported) and call_site.has_non_literal_data())
        )
        first = len(self.storages.ops)
        if (from_outside or name == "set") and imported_values.link_to_origin(self.storages, self.exported, tensor):
            pass
        elif name == "set" and self.has_children:
            self.storages.add_source(tensor, Kind.OPAQUE, collective_recorder.ANOTHER_PROCESS)
        elif from_outside and literal_precision(tensor) is None:
            self.storages.add_source(tensor, Kind.OPAQUE, imported_values.OUTSIDE)
            self.storages.ops[-1].independent_of_tape = not self.exported.arrays
        else:
            self.storages.add_source(tensor, Kind.DATA, "data")
        for op in self.storages.ops[first:]:
            call_site.locate(op)

    def _note_number(self, tensor: torch.Tensor, value: object) -> None:
        if isinstance(value, float | complex) and is_plain(tensor):
            self.numbers[value] = self.storages.read(tensor)

    def _copied_storage(self, target: torch.Tensor, source: object) -> Version | None:
        """Returns the source's version if this copies a whole storage as bytes, as `deepcopy` does."""
        whole = all(
            isinstance(t, torch.Tensor) and t.dtype == torch.uint8 and is_plain(t) and fills_storage(t)
            for t in (target, source)
        )
        version = self.storages.version(source) if whole and isinstance(source, torch.Tensor) else None
        return version if version and version.dtype != torch.uint8 else None

    def _cloned_borrowed_version(self, given: dict[str, Any]) -> Version | None:
        """Returns the source's version if this clones a whole borrowed storage, so that the clone can share it.

        `deepcopy` clones each parameter, and the clone is often cast and dropped at once.
        """
        source = given["self"]
        alike = is_plain(source) and given.get("memory_format") in (None, torch.preserve_format)
        version = (
            self.storages.read(source).version
            if alike and fills_storage(source) and source.is_floating_point()
            else None
        )
        return version if version in self.storages.borrowed and not source.is_neg() else None

    def _export_hook(self, name: str) -> Callable[..., Any]:
        """Returns a replacement for the named tensor method that also records the exported value."""
        original = getattr(torch.Tensor, name)

        @wraps(original)
        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = original(tensor, *args, **kwargs)
            # PyTorch reads values for its own use: an optimizer its step count, and a comparator for its message.
            if self._is_listening() and not (name in ("item", "tolist") and call_site.is_torch_frame(sys._getframe(1))):
                with unobserved(), self._guarded():
                    if self.integers and is_plain(tensor) and is_discrete(tensor.dtype) and name in INTEGER_EXPORTS:
                        result = self.integers.add(self.storages.read(tensor), result, name)
                    if is_plain(tensor) and (tensor.is_floating_point() or tensor.is_complex()) and name != "__int__":
                        saved = flat_view(tensor) if name == "__reduce_ex__" else tensor
                        self.exported.add(self.storages.read(saved), result)
            return result

        return method

    def _operand_listener(self) -> Callable[..., Any]:
        """Returns the listener that records the operands of subtractions in test code."""

        def listener(value: Any, file: str, position: Position, is_right: bool) -> Any:
            if self._is_listening() and is_numeric(value):
                with unobserved(), self._guarded():
                    self.subtractions.note(
                        (file, position), is_right, imported_values.snapshot(self.storages, self.exported, value)
                    )
            return value

        return listener

    def _is_listening(self) -> bool:
        """Returns False while a compiler traces or a stream captures, in tolbot's arithmetic, and after a failure."""
        return not (
            torch.compiler.is_compiling()
            or self.failure
            or torch._C._is_torch_function_all_disabled()
            or is_capturing()
        )

    def _locate(self, ref: Ref) -> None:
        if ref.version:
            call_site.locate(ref.version.op)


def _wraps_tensors(kind: type) -> bool:
    """Returns whether this is a wrapper subclass, as `DTensor` and quantized weights are.

    The compiler's own subclasses, such as `FunctionalTensor`, don't count.
    """
    return is_traceable_wrapper_subclass_type(kind) and not kind.__module__.startswith("torch._subclasses")
