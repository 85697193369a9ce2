"""Puts each `torch.distributed` call on the tape, and publishes this rank's inputs to the other ranks."""

import sys
from collections import Counter
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tolbot.shadow.tape import call_site
from tolbot.shadow.tape.kernels.collectives import REDUCTIONS, UNKNOWN_REDUCTION, Collective, CollectiveKind
from tolbot.shadow.tape.ops import Kind, Op, Version
from tolbot.shadow.tape.ranks.exchange import TapeExchange
from tolbot.shadow.tape.storages import Storages, fills_storage, is_plain

NAMESPACES = ("c10d", "_c10d_functional")
# The operators of these reach other ranks by themselves.
_OTHER_NAMESPACES = ("_dtensor", "symm_mem")
# The op name for data that a test loads after it has started a child process.
ANOTHER_PROCESS = "another process"
# These change no values, since the recorder has already waited for each collective.
_NO_OPS = {"wait_tensor", "wait_tensors", "_wrap_tensor_autograd", "barrier", "monitored_barrier_", "check_for_nan"}
_SENDS = {"send", "isend"}
# These treat each of their inputs as a call of its own. Other coalesced calls act on their inputs laid end to end.
_COALESCED = ("all_gather_into_tensor_coalesced", "allgather_into_tensor_coalesced", "reduce_scatter_tensor_coalesced")
# For each collective: its kind, its input argument, and its output argument (None if it returns the result).
_SIGNATURES: dict[str, tuple[CollectiveKind, str, str | None]] = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), ("reduce", "tensors", "tensors")),
    **dict.fromkeys(("allgather_", "gather_"), ("gather", "input_tensors", "output_tensors")),
    **dict.fromkeys(("_allgather_base_", "gather_into_tensor_"), ("gather", "input_tensor", "output_tensor")),
    "allgather_coalesced_": ("gather", "input_list", "output_lists"),
    "allgather_into_tensor_coalesced_": ("gather", "inputs", "outputs"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor", "output_tensor"),
    "broadcast_": ("broadcast", "tensors", "tensors"),
    "scatter_": ("scatter", "input_tensors", "output_tensors"),
    "alltoall_": ("exchange", "input_tensors", "output_tensors"),
    "alltoall_base_": ("exchange", "input", "output"),
}
_FUNCTIONAL_SIGNATURES: dict[str, tuple[CollectiveKind, str, str | None]] = {
    "all_reduce": ("reduce", "input", None),
    "all_reduce_": ("reduce", "input", "input"),
    "all_reduce_coalesced": ("reduce", "inputs", None),
    "all_reduce_coalesced_": ("reduce", "inputs", "inputs"),
    "all_gather_into_tensor": ("gather", "input", None),
    "all_gather_into_tensor_out": ("gather", "input", "out"),
    "all_gather_into_tensor_coalesced": ("gather", "inputs", None),
    "reduce_scatter_tensor": ("reduce_scatter", "input", None),
    "reduce_scatter_tensor_out": ("reduce_scatter", "input", "out"),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", "inputs", None),
    "broadcast": ("broadcast", "input", None),
    "broadcast_": ("broadcast", "input", "input"),
    "all_to_all_single": ("exchange", "input", None),
}


class CollectiveRecorder:
    """Records the collectives that one rank calls."""

    def __init__(self, storages: Storages, exchange: TapeExchange | None) -> None:
        """Without an `exchange`, the other ranks are not recorded, so every result stays opaque."""
        self._storages, self._exchange = storages, exchange
        self._call_counts: Counter[tuple[object, ...]] = Counter()

    def begin(self, func: Any, given: dict[str, Any]) -> Callable[[Any], None] | None:
        """Publishes a collective's inputs, and returns the function that tapes its result, if one is needed.

        Whatever an unsupported call writes is opaque.
        """
        name, storages = func.overloadpacket.__name__, self._storages
        if name in _NO_OPS or name in _SENDS:
            return None
        reads: list[Version] = []
        for tensor in filter(is_plain, _tensors(given)):
            reads += filter(None, [storages.read(tensor).version])
            storages.will_change(tensor)
        if not (signature := (_SIGNATURES if func.namespace == "c10d" else _FUNCTIONAL_SIGNATURES).get(name)):
            return self._unfollowed(func, reads, _tensors(given) if func.namespace == "c10d" else [])
        kernel, root = self._kernel(func, signature[0], given), given.get("root_rank", given.get("src"))
        inputs, written = _tensors(given[signature[1]]), _tensors(given[signature[2]]) if signature[2] else []
        if not (self._exchange and _is_supported(kernel, inputs, written, given)):
            return self._unfollowed(func, reads, written)
        if kernel.group_rank in kernel.senders:
            self._exchange.publish(kernel, [storages.read(tensor) for tensor in inputs])
        if root not in (None, kernel.group_rank) and kernel.kind in ("reduce", "gather"):
            return None
        before = [None if fills_storage(tensor) else storages.read(tensor).version for tensor in written]

        def finish(result: Any) -> None:
            _wait(func, result)
            op = storages.new_op(Kind.OPAQUE, kernel.name)
            pairs = zip(written, before, strict=True) if written else [(t, None) for t in _tensors(result)]
            op.written = [storages.write(tensor, op, version) for tensor, version in pairs]
            op.kernel, op.arguments, op.reads = kernel, {"results": op.written}, list(filter(None, before))
            call_site.locate(op)

        return finish

    def _unfollowed(self, func: Any, reads: list[Version], written: list[torch.Tensor]) -> Callable[[Any], None]:
        """Returns the function that tapes a call as opaque.

        It does not wait, since the peer of a receive may itself be waiting for this rank. Values that arrive later are
        an unseen write on top of this one.
        """

        def finish(result: Any) -> None:
            op = self._storages.new_op(Kind.OPAQUE, str(func.overloadpacket))
            op.reads = reads
            op.returned = [self._storages.write(t, op) for t in written or _tensors(result) if is_plain(t)]
            call_site.locate(op)

        return finish

    def is_repeated_copy(self, target: torch.Tensor, source: object) -> bool:
        """Returns whether this `copy_` only repeats a collective's result, as gloo does on each wait for some."""
        if not isinstance(source, torch.Tensor) or not is_plain(source) or not is_plain(target):
            return False
        version = self._storages.version(target)
        received = version is not None and isinstance(version.op.kernel, Collective)
        return received and not self._storages.version(source) and torch.equal(target.flatten(), source.flatten())

    def _kernel(self, func: Any, kind: CollectiveKind, given: dict[str, Any]) -> Collective:
        """Describes a call, numbering it within its process group so that every rank gives it the same ID."""
        group = dist.ProcessGroup.unbox(given["process_group"]) if func.namespace == "c10d" else given["group_name"]
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[attr-defined, arg-type]
        group_key = group.group_name, *dist.get_process_group_ranks(group)
        self._call_counts[group_key] += 1
        senders = (
            [given["root_rank" if "root_rank" in given else "src"]]
            if kind in ("broadcast", "scatter")
            else range(group.size())
        )
        call, (reduction, factors) = (*group_key, self._call_counts[group_key]), _reduction(given.get("reduce_op"))
        name, coalesced = str(func.overloadpacket), func.overloadpacket.__name__.startswith(_COALESCED)
        return Collective(name, kind, call, group.rank(), group.size(), senders, reduction, coalesced, factors)


def _reduction(given: Any) -> tuple[str | None, list[float]]:
    """Returns the name of a call's reduction, and this rank's factor for a `PREMUL_SUM` if torch can tell it."""
    if isinstance(given, str | None):
        return given and given.lower(), []
    if not hasattr(given, "op"):
        return UNKNOWN_REDUCTION, []
    name = dist.ReduceOp.RedOpType(given.op()).name.lower()
    if name == "premul_sum" and (unbox := getattr(dist.ReduceOp, "unbox", None)):
        return "sum", [float(unbox(given).factor)]
    return name, []


def _is_supported(
    kernel: Collective, inputs: list[torch.Tensor], written: list[torch.Tensor], given: dict[str, Any]
) -> bool:
    """Returns whether the call can be re-executed: even splits, a supported reduction and plain tensors."""
    splits = [given.get("input_split_sizes", ()), given.get("output_split_sizes", ())]
    if kernel.kind in ("reduce_scatter", "scatter", "exchange") and not kernel.coalesced:
        splits.append([tensor.numel() for tensor in inputs])
    even = all(len(set(sizes)) <= 1 for sizes in splits)
    known = kernel.reduction in (None, UNKNOWN_REDUCTION, *REDUCTIONS)
    return even and known and all(map(is_plain, (*inputs, *written))) and not _is_deferred()


def _is_deferred() -> bool:
    """Returns whether `_coalescing_manager` was given a device, whose back end starts the calls only at its end."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name == "_coalescing_manager")
    return any(frame.f_locals.get("device") for frame in frames)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _wait(func: Any, result: Any) -> None:
    if func.namespace == "c10d":
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if work is not None:
            work.wait()
    else:
        for tensor in _tensors(result):
            torch.ops._c10d_functional.wait_tensor(tensor)


def is_from_another_rank(op: Op) -> bool:
    """Returns whether an opaque op is a collective, a message, or a file that another process may have written."""
    return op.name == ANOTHER_PROCESS or op.name.partition(".")[0] in (*NAMESPACES, *_OTHER_NAMESPACES)


def has_peers() -> bool:
    """Returns whether this process is one of several in a process group."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
