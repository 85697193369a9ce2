"""An operator cut loose from the large storages of which it touches only a part."""

from dataclasses import replace
from typing import Any

import torch

from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Op, Ref, Version, each, refs_in


def compact(op: Op) -> Op:
    """Its outputs are those of `op`, in order. Running it costs what its operands do, whatever lies around them."""
    if isinstance(op.kernel, TracedKernel) or not any(ref.is_a_small_part for ref in refs_in(op.arguments.values())):
        return op
    known: dict[Ref, Ref] = {}

    def cut(_: str, value: Any) -> Any:
        if isinstance(value, Ref) and value.is_a_small_part and value.version:
            earlier = value.version.before if value.version.op is op else None
            before = earlier and _alone(replace(value, version=earlier), None).version
            return known.setdefault(value, _alone(value, before))
        return value

    arguments = each(cut, op.arguments)
    return replace(op, arguments=arguments, written=[known.get(ref, ref) for ref in op.written])


def _alone(ref: Ref, before: Version | None) -> Ref:
    assert ref.version
    dense = ref.real.resolve_conj().resolve_neg().contiguous()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1).clone()
    return Ref(Version.of(ref.version.op, flat, before), ref.dtype, ref.size, dense.stride(), 0, number=ref.number)
