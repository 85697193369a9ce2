"""Puts each call of `torch.distributed` on the tape, and publishes what this rank gives to it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tolbot.shadow.tape import call_site
from tolbot.shadow.tape.kernels.collectives import REDUCTIONS, UNTOLD, Collective, Way
from tolbot.shadow.tape.ops import Kind, Op
from tolbot.shadow.tape.ranks.exchange import Exchange
from tolbot.shadow.tape.storages import Storages, fills_storage, is_plain

NAMESPACES = ("c10d", "_c10d_functional")
# What a test loads once it has started a child.
ANOTHER_PROCESS = "another process"
# These change no values, since each collective has been waited for.
_IDLE = {"wait_tensor", "_wrap_tensor_autograd", "barrier", "monitored_barrier_", "check_for_nan"}
# The way, the argument that the rank gives, and the one that is written. With none, the result is returned.
_FORMS: dict[str, tuple[Way, str, str | None]] = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), ("reduce", "tensors", "tensors")),
    **dict.fromkeys(("allgather_", "gather_"), ("gather", "input_tensors", "output_tensors")),
    "_allgather_base_": ("gather", "input_tensor", "output_tensor"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor", "output_tensor"),
    "broadcast_": ("broadcast", "tensors", "tensors"),
    "scatter_": ("scatter", "input_tensors", "output_tensors"),
    "alltoall_": ("exchange", "input_tensors", "output_tensors"),
    "alltoall_base_": ("exchange", "input", "output"),
}
_FUNCTIONAL_FORMS: dict[str, tuple[Way, str, str | None]] = {
    "all_reduce": ("reduce", "input", None),
    "all_reduce_": ("reduce", "input", "input"),
    "all_gather_into_tensor": ("gather", "input", None),
    "reduce_scatter_tensor": ("reduce_scatter", "input", None),
    "broadcast": ("broadcast", "input", None),
    "broadcast_": ("broadcast", "input", "input"),
    "all_to_all_single": ("exchange", "input", None),
}


class Calls:
    def __init__(self, storages: Storages, exchange: Exchange) -> None:
        self._storages, self._exchange = storages, exchange
        self._made: Counter[tuple[object, ...]] = Counter()

    def begin(self, func: Any, given: dict[str, Any]) -> Callable[[Any], None] | None:
        """Returns what to do with the result. What a call that isn't followed writes counts as an unseen kernel's."""
        name, storages = func.overloadpacket.__name__, self._storages
        if name in _IDLE:
            return None
        for tensor in filter(is_plain, _tensors(given)):
            storages.read(tensor)
            storages.will_change(tensor)
        if not (form := (_FORMS if func.namespace == "c10d" else _FUNCTIONAL_FORMS).get(name)):
            return None
        kernel, root = self._kernel(func, form[0], given), given.get("root_rank", given.get("src"))
        inputs, written = _tensors(given[form[1]]), _tensors(given[form[2]]) if form[2] else []
        if not _is_followed(kernel, inputs, written, given):
            return None
        if kernel.place in kernel.senders:
            self._exchange.publish(kernel, [storages.read(tensor) for tensor in inputs])
        if root not in (None, kernel.place) and kernel.way in ("reduce", "gather"):
            return None
        before = [None if fills_storage(tensor) else storages.read(tensor).version for tensor in written]

        def finish(result: Any) -> None:
            _wait(func, result)
            op = storages.new_op(Kind.OPAQUE, kernel.name)
            pairs = zip(written, before, strict=True) if written else [(result, None)]
            op.written = [storages.write(tensor, op, version) for tensor, version in pairs]
            op.kernel, op.arguments, op.reads = kernel, {"results": op.written}, list(filter(None, before))
            call_site.locate(op)

        return finish

    def delivers_again(self, target: torch.Tensor, source: object) -> bool:
        """gloo copies some results into place each time that they are waited for."""
        if not isinstance(source, torch.Tensor) or not is_plain(source) or not is_plain(target):
            return False
        version = self._storages.version(target)
        received = version is not None and isinstance(version.op.kernel, Collective)
        return received and not self._storages.version(source) and torch.equal(target.flatten(), source.flatten())

    def _kernel(self, func: Any, way: Way, given: dict[str, Any]) -> Collective:
        group = dist.ProcessGroup.unbox(given["process_group"]) if func.namespace == "c10d" else given["group_name"]
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[attr-defined, arg-type]
        known_as = group.group_name, *dist.get_process_group_ranks(group)
        self._made[known_as] += 1
        senders = (
            [given["root_rank" if "root_rank" in given else "src"]]
            if way in ("broadcast", "scatter")
            else range(group.size())
        )
        reduction = given.get("reduce_op")
        if not isinstance(reduction, str | None):
            reduction = dist.ReduceOp.RedOpType(reduction.op()).name if hasattr(reduction, "op") else UNTOLD
        call = (*known_as, self._made[known_as])
        return Collective(
            str(func.overloadpacket), way, call, group.rank(), group.size(), senders, reduction and reduction.lower()
        )


def _is_followed(
    kernel: Collective, inputs: list[torch.Tensor], written: list[torch.Tensor], given: dict[str, Any]
) -> bool:
    shares = [given.get("input_split_sizes", ()), given.get("output_split_sizes", ())]
    shares += [[t.numel() for t in inputs]] if kernel.way in ("reduce_scatter", "scatter", "exchange") else []
    even = all(len(set(sizes)) <= 1 for sizes in shares)
    return even and kernel.reduction in (None, UNTOLD, *REDUCTIONS) and all(map(is_plain, (*inputs, *written)))


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _wait(func: Any, result: Any) -> None:
    if func.namespace == "c10d":
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if work is not None:
            work.wait()
    else:
        torch.ops._c10d_functional.wait_tensor(result)


def is_from_another_rank(op: Op) -> bool:
    """For an opaque step: whether it is a collective, a message or a file that another process may have written."""
    return isinstance(op.kernel, Collective) or op.name == ANOTHER_PROCESS or op.name.partition(".")[0] in NAMESPACES
