"""Makes Inductor call an operator's eager kernel, in place of its decomposition or lowering."""

from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

# torch_npu loads its backend at the first compile, and would then register its own decompositions over a fallback.
_ASCEND_LOADER = "torch_npu.utils._dynamo"


def set_fallbacks(overloads: Iterable[Any]) -> ExitStack:
    """Makes Inductor fall back for these overloads, as `inductor_setting`'s code does. Closing the result undoes it."""
    from torch._inductor import decomposition, lowering

    if _has_an_npu():
        import_module(_ASCEND_LOADER).register_inductor_npu()
    undo = ExitStack()
    undo.callback(decomposition.fast_random_decomps.cache_clear)
    undo.callback(setattr, torch.compiler.config, "cache_key_tag", torch.compiler.config.cache_key_tag)
    for overload in overloads:
        if overload not in lowering.fallbacks:
            undo.callback(lowering.fallbacks.discard, overload)
        for table in (decomposition.decompositions, lowering.lowerings):
            undo.callback(_restore, table, overload, table.pop(overload, None))
        lowering.make_fallback(overload, warn=False)
        # The compile caches know nothing of these tables, and would return the old code.
        if (tag := f"+{overload}") not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += tag
    decomposition.fast_random_decomps.cache_clear()
    return undo


def inductor_setting(operators: Iterable[str]) -> str:
    """Returns one line of Python with the effect of `set_fallbacks`, for code that doesn't depend on tolbot."""
    steps = ["from torch._inductor import decomposition as d, lowering"]
    if _has_an_npu():
        steps += [f"from {_ASCEND_LOADER} import register_inductor_npu", "register_inductor_npu()"]
    for name in operators:
        steps += [
            f"op = torch.ops.{name}",
            "d.decompositions.pop(op, None)",
            "lowering.make_fallback(op, warn=False)",
            "torch.compiler.config.cache_key_tag += f'+{op}'",
        ]
    return "; ".join([*steps, "d.fast_random_decomps.cache_clear()"])


def _has_an_npu() -> bool:
    return hasattr(torch, "npu") and bool(torch.npu.is_available())


def _restore(table: dict[Any, Any], key: object, value: object) -> None:
    table.pop(key, None)
    if value is not None:
        table[key] = value
