"""Reads from an operator's schema and dispatch keys what it reads and writes, and how it is implemented."""

import re
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These read only the shape of `self`.
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
# These overwrite `self` without reading it.
OVERWRITE = {"copy", "fill", "zero", "uniform", "normal", "bernoulli", "random", "exponential"}
# Operators that are tagged as seeded, but compute on their operands whether or not they draw random numbers.
_SEEDED_BUT_COMPUTING = re.compile(r"attention|scaled_dot|rnn|lstm|gru|rrelu|softmax|^native_dropout|^_fused_dropout")


def base_name(func: Any) -> str:
    """Returns an operator's name without namespace, overload or in-place suffix: `add` for `aten.add_.Tensor`."""
    name: str = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def is_random(func: Any) -> bool:
    """Returns whether the operator only draws random numbers, which makes its result input data."""
    name = base_name(func)
    seeded = torch.Tag.nondeterministic_seeded in func.tags or name.startswith("_philox")
    return seeded and func.namespace in ("aten", "prims") and not _SEEDED_BUT_COMPUTING.search(name)


def written_names(func: Any, arguments: dict[str, Any]) -> list[str]:
    """Returns the names of the arguments that this call writes to."""
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    name = base_name(func)
    if (name.endswith("_batch_norm") and arguments.get("training")) or name.startswith("batch_norm_gather_stats"):
        names += ["running_mean", "running_var"]  # Their schemas don't mark these as written.
    return [name for name in dict.fromkeys(names) if arguments.get(name) is not None]


def python_kernel_key(func: Any, backend: str, given: dict[str, Any]) -> torch._C.DispatchKey | None:
    """Returns the dispatch key under which Python code implements a custom operator for these arguments, if any."""
    if func.namespace in ("aten", "prims"):
        return None
    on_cpu = all(leaf.is_cpu for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor))
    for key in ("CPU" if on_cpu else backend, "CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key):
            in_python = f"{func.name().replace('::', '/')}/{key}" in torch.library._impls
            return getattr(torch._C.DispatchKey, key) if in_python else None
    return None


def _chunk_cat_mixed_dtype(tensors: list[torch.Tensor], dim: int, num_chunks: int, *, out: torch.Tensor) -> None:
    torch._chunk_cat([tensor.to(out.dtype) for tensor in tensors], dim, num_chunks, out=out)


# Operators in C++, outside aten, that only cast and move data. A recording runs these equivalents in their place.
EQUIVALENTS = {"fsdp::chunk_cat_mixed_dtype": _chunk_cat_mixed_dtype}


@cache
def is_composite(func: Any, backend: str) -> bool:
    """Returns whether the operator runs on this backend through its CompositeImplicitAutograd decomposition."""
    name, has_kernel = func.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name) or not has_kernel(name, COMPOSITE):
        return False
    return not any(has_kernel(name, key) for key in (backend, "CompositeExplicitAutograd"))
