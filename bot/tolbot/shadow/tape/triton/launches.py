"""Records each Triton launch, compiled or interpreted. The hook is below autotuning and heuristics."""

import inspect
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from tolbot.protocol.requirements import why_triton_is_opaque
from tolbot.shadow.tape.fused_ops import FusedOps
from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Op, Ref
from tolbot.shadow.tape.storages import flat_view, is_plain
from tolbot.shadow.tape.trace import Node, NoFloat64Error, Trace, TraceOptions
from tolbot.shadow.tape.triton.arguments import Descriptor, Launch, Pointer, is_one, tuple_like
from tolbot.shadow.tape.triton.targets import INTERPRETER, Target, current_target
from tolbot.tensors.internals.import_hooks import when_imported
from tolbot.tensors.internals.monkeypatch import Function, replace

# A launcher takes the grid, the stream, the function, two kinds of metadata and two hooks, then the kernel's arguments.
_LAUNCHER_ARGUMENTS = 9
_LARGEST_POINTER_TABLE = 4096
_Described = tuple[Launch, list[torch.Tensor]]


def install(fused_ops: FusedOps, stack: ExitStack) -> None:
    """Patches Triton, once it is imported, so that each launch is taped as one operator."""

    def hook(owner: str, name: str, wrap: Any, module: Any) -> None:
        if hasattr(getattr(module, owner, None), name):
            replace(stack, getattr(module, owner), name, partial(wrap, fused_ops))

    def hook_interpreter(module: Any) -> None:
        kind = getattr(module, "InterpretedFunction", None)
        if kind is None or hasattr(kind, "run"):
            hook("InterpretedFunction", "run", _recorded, module)
            return
        # Before 3.6, `run` is an attribute of each kernel, and `kernel[grid]` bypasses it.
        run = _recorded(fused_ops, lambda kernel, /, *args, **kwargs: vars(kernel)["run"](*args, **kwargs))
        shadowing = property(lambda kernel: partial(run, kernel), lambda kernel, own: vars(kernel).update(run=own))
        stack.enter_context(patch.object(kind, "run", shadowing, create=True))
        replace(stack, kind, "__getitem__", lambda _: lambda kernel, grid: partial(kernel.run, grid=grid, warmup=False))

    def hook_compiled(module: Any) -> None:
        kind = getattr(module, "CompiledKernel", None)
        if kind and (own := vars(kind).get("run")):
            active = [fused_ops]
            stack.callback(active.clear)  # Inductor keeps launchers, which must not keep the tape.
            launcher = property(lambda kernel: _Launcher(own.__get__(kernel), kernel, active))
            stack.enter_context(patch.object(kind, "run", launcher))

    when_imported(stack, "triton.compiler.compiler", hook_compiled)
    when_imported(stack, "triton.runtime.jit", partial(hook, "JITFunction", "run", _recorded))
    when_imported(stack, "triton.runtime.interpreter", hook_interpreter)
    when_imported(stack, "triton.runtime.autotuner", partial(hook, "Autotuner", "_bench", _restoring_arguments))


class TritonLaunch(TracedKernel):
    """One launch of a Triton kernel. Its inputs are the whole storages that its arguments point into."""

    def __init__(self, call: Launch, op: Op, before: Sequence[Ref]) -> None:
        self.name, self.target = call.function.__name__, call.target
        self._call, self._before = call, before
        self._after: list[Ref] = op.arguments["inputs"]

    @property
    def caveat(self) -> str | None:
        wrong = self._call.interpreted and any(node.dtype == torch.bfloat16 for node in self.trace.nodes)
        return "Triton's interpreter gets bfloat16 wrong, so run it on a GPU" if wrong else None

    def tensor_arguments(self) -> dict[str, tuple[Node, Ref]]:
        """Returns, for each floating-point tensor among the arguments, the trace's input and the tensor as it was."""
        found = {}
        for name, value in self._call.arguments.items():
            pointer = value.base if isinstance(value, Descriptor) else value
            if isinstance(pointer, Pointer) and (whole := self._before[pointer.storage]).dtype.is_floating_point:
                view = Ref(
                    whole.version, whole.dtype, pointer.size, pointer.stride, pointer.offset // whole.dtype.itemsize
                )
                found[name] = self.trace.inputs[pointer.storage], view
        return found

    def in_float64(self, arguments: Mapping[str, Any], inside: TraceOptions) -> Sequence[torch.Tensor | None]:
        trace, storages = self.trace, arguments["inputs"]
        for flat, before, after in zip(storages, self._before, self._after, strict=True):
            if not before.inexact and not inside.frozen and not torch.equal(flat, before.real):
                raise RuntimeError("an integer input comes out differently")
            if not before.inexact and after is not before:
                flat.copy_(after.real)
        # A storage that the real launch left unchanged belongs to the caller, but the trace may still write to it.
        written = [after is not before for before, after in zip(self._before, self._after, strict=True)]
        buffers = [
            flat if is_written or node not in trace.results else flat.clone()
            for flat, is_written, node in zip(storages, written, trace.inputs, strict=True)
        ]
        trace.run(buffers, inside)
        for flat, unknown in zip(storages, self._unknown, strict=True):
            if unknown is not None:
                flat.masked_fill_(unknown, math.nan)
        return ()

    def _build_trace(self) -> Trace:
        if why := _why_opaque():
            raise NoFloat64Error(why)
        from tolbot.shadow.tape.triton.tracer import trace_launch

        trace, stored = trace_launch(self._call, [ref.real for ref in self._before])
        # The elements that programs outside the sample wrote. Their float64 values are unknown.
        self._unknown = [
            (before.real.double() != after.real.double()) & ~mask
            if trace.sample and before.inexact and after is not before
            else None
            for before, after, mask in zip(self._before, self._after, stored, strict=True)
        ]
        return trace


def _why_opaque() -> str | None:
    return why_triton_is_opaque(sys.modules["triton"].__version__)


def _recorded(fused_ops: FusedOps, original: Function) -> Function:
    """Wraps a Triton kernel's `run` method to tape each launch, other than a warm-up."""

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launch = partial(original, kernel, *args, grid=grid, warmup=warmup, **kwargs)
        described = None if warmup else fused_ops.run_guarded(lambda: _describe(fused_ops, kernel, grid, args, kwargs))
        if described is None:
            return launch()
        call, storages = described
        return fused_ops.record(launch, storages, partial(TritonLaunch, call))

    return run


class _Launcher:
    """Stands in for `CompiledKernel.run`, which `compiled[grid](...)` calls, and tapes each launch.

    The recorder is paused inside `JITFunction.run` and Inductor's code, so their launches are not taped again.
    """

    def __init__(self, launcher: Function, compiled: Any, active: list[FusedOps]) -> None:
        self._launcher, self._compiled, self._active = launcher, compiled, active

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_launcher"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        launch = partial(self._launcher, *args, **kwargs)
        for fused_ops in self._active:
            if described := fused_ops.run_guarded(partial(_describe_compiled, fused_ops, self._compiled, args)):
                return fused_ops.record(launch, described[1], partial(TritonLaunch, described[0]))
        return launch()


def _describe_compiled(fused_ops: FusedOps, compiled: Any, args: Sequence[Any]) -> _Described | None:
    """Describes a call of a compiled kernel's launcher. Returns None if it has no Python source.

    A value that was compiled in, such as a `constexpr` or an integer that was 1, wins over the one that is passed.
    From Triton 3.7 on, the last of them may be left out.
    """
    source, values = compiled.src, args[_LAUNCHER_ARGUMENTS:]
    if not hasattr(source, "fn"):
        return None
    names, constants = source.fn.arg_names, source.constants

    def in_force(path: tuple[int, ...], value: Any) -> Any:
        if path in constants or not isinstance(value, tuple):
            return constants.get(path, value)
        return tuple_like(value, [in_force((*path, index), item) for index, item in enumerate(value)])

    given = dict(zip(source.signature, values, strict=False))
    arguments = {
        name: in_force((index,), given.get(name))
        for index, name in enumerate(names)
        if name in given or (index,) in constants
    }
    described = _describe(fused_ops, source.fn, args[:3], (), {"num_warps": compiled.metadata.num_warps} | arguments)
    if described:
        described[0].types = {name: kind for name, kind in source.signature.items() if isinstance(kind, str)} | {
            name: "constexpr" for index, name in enumerate(names) if (index,) in constants
        }
    return described


def _restoring_arguments(fused_ops: FusedOps, original: Function) -> Function:
    """Wraps the autotuner's benchmark to restore what its timing runs write, since those are not taped."""

    def bench(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        flats = map(flat_view, _tensors((*args, *kwargs.values())))
        saved = fused_ops.run_guarded(lambda: [(flat, flat.clone()) for flat in flats]) or []
        with fused_ops.paused():
            try:
                return original(tuner, *args, **kwargs)
            finally:
                for flat, contents in saved:
                    flat.copy_(contents)

    return bench


def _describe(fused_ops: FusedOps, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> _Described | None:
    """Returns a launch's description and a flat view of each of its storages, or None if the arguments don't bind."""
    from triton.runtime.jit import mangle_type

    signature = inspect.signature(kernel.fn)
    try:
        bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters.keys()})
    except TypeError:  # Triton will report this itself.
        return None
    bound.apply_defaults()
    storages: dict[torch.UntypedStorage, torch.Tensor] = {}

    def detach(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple_like(value, [detach(item) for item in value])
        if hasattr(value, "block_shape") and hasattr(value, "base"):
            rounds = getattr(value, "round_f32_to_tf32", False)
            return Descriptor(detach(value.base), value.shape, value.strides, value.block_shape, value.padding, rounds)
        if (tensor := next(_tensors([value]), None)) is None:
            return value
        storages.setdefault(tensor.untyped_storage(), flat_view(tensor))
        index = list(storages).index(tensor.untyped_storage())
        return Pointer(
            index,
            int(tensor.storage_offset()) * tensor.itemsize,
            mangle_type(value),
            tuple(tensor.shape),
            tensor.stride(),
        )

    arguments = {name: detach(value) for name, value in bound.arguments.items()}
    for table in list(storages.values()):
        if table.dtype in (torch.int64, torch.uint64) and len(table) <= _LARGEST_POINTER_TABLE:
            for flat in fused_ops.storages.pointed_to(table):
                storages.setdefault(flat.untyped_storage(), flat)
    size = tuple(map(int, grid(dict(bound.arguments)) if callable(grid) else grid))
    interpreted = type(kernel).__name__ == "InterpretedFunction"
    flats = [
        storages.pop(key) for key in list(storages)
    ]  # Empty the dict: `detach` is recursive, so its closure outlives this call.
    if interpreted or _why_opaque():  # Another release may lack what is asked of it below.
        target, types = INTERPRETER if interpreted else Target(), {}
    else:
        target, types = current_target(kwargs), {p.name: _type_of(p, arguments[p.name]) for p in kernel.params}
    addresses = [flat.untyped_storage().data_ptr() for flat in flats]
    return Launch(kernel.fn, arguments, (*size, 1, 1)[:3], interpreted, target, types, addresses), flats


def _type_of(parameter: Any, value: object) -> str:
    """Returns the type that the compiler gives an argument, or "" for that of its value."""
    return parameter.annotation_type or ("constexpr" if is_one(value) and not parameter.do_not_specialize else "")


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yields the plain tensors among the arguments. Descriptors and `triton.reinterpret` hold theirs as `base`."""
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(
            tensor := value if isinstance(value, torch.Tensor) else getattr(value, "base", None), torch.Tensor
        ):
            yield from [tensor] if is_plain(tensor) else []
