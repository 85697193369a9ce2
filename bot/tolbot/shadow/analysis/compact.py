"""Detaches an operator from large storages of which it touches only a small part."""

from dataclasses import replace
from typing import Any

import torch

from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Op, Ref, Version, map_arguments, refs_in


def compact(op: Op) -> Op:
    """Returns an equivalent operator whose cost depends on its operands' size, and not on that of their storages.

    Its outputs correspond to those of `op`, in order.
    """
    if isinstance(op.kernel, TracedKernel) or not any(ref.is_small_view for ref in refs_in(op.arguments.values())):
        return op
    known: dict[Ref, Ref] = {}

    def detach(_: str, value: Any) -> Any:
        if isinstance(value, Ref) and value.is_small_view and value.version:
            earlier = value.version.before if value.version.op is op else None
            before = earlier and _in_own_storage(replace(value, version=earlier), None).version
            return known.setdefault(value, _in_own_storage(value, before))
        return value

    arguments = map_arguments(detach, op.arguments)
    return replace(op, arguments=arguments, written=[known.get(ref, ref) for ref in op.written])


def _in_own_storage(ref: Ref, before: Version | None) -> Ref:
    """Returns a copy of the tensor in a contiguous storage of its own."""
    assert ref.version
    dense = ref.real.resolve_conj().resolve_neg().contiguous()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1).clone()
    return Ref(Version.of(ref.version.op, flat, before), ref.dtype, ref.size, dense.stride(), 0, number=ref.number)
