"""What an operator reads and writes, beyond what its schema says."""

from typing import Any

import torch

EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These read only the shape of `self`.
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
OVERWRITE = {"copy", "fill", "zero", "uniform", "normal", "bernoulli", "random", "exponential"}


def base_name(func: Any) -> str:
    """`add` for `aten.add_.Tensor`."""
    name: str = func.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def is_random(func: Any, arguments: dict[str, Any]) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in func.tags
    return seeded and "query" not in arguments and base_name(func) != "native_dropout"


def written_names(func: Any, arguments: dict[str, Any]) -> list[str]:
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    if base_name(func).endswith("_batch_norm") and arguments.get("training"):
        names += ["running_mean", "running_var"]  # Their schemas don't say so.
    return [name for name in dict.fromkeys(names) if arguments.get(name) is not None]
