"""Records each call of a function that Inductor compiled."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from tolbot.shadow.tape.fused_ops import FusedOps
from tolbot.shadow.tape.kernels.graphs import CompiledGraph
from tolbot.shadow.tape.storages import is_plain
from tolbot.tensors.internals.import_hooks import when_imported
from tolbot.tensors.internals.monkeypatch import Function, replace


def install(fused_ops: FusedOps, stack: ExitStack) -> None:
    """Patches Inductor, once it is imported, so that each call of a compiled graph is taped as one operator."""

    def hook(module: Any) -> None:
        from torch._functorch import config as autograd_config
        from torch._inductor import config

        # A compiled graph loaded from either cache lacks the `GraphModule` that it was generated from.
        stack.enter_context(config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
        stack.enter_context(autograd_config.patch(enable_autograd_cache=False))
        replace(stack, module.CompiledFxGraph, "__init__", _keeping_graph)
        replace(stack, module.CompiledFxGraph, "__call__", partial(_recorded, fused_ops))

    when_imported(stack, "torch._inductor.output_code", hook)


def _keeping_graph(original: Function) -> Function:
    """Wraps `CompiledFxGraph.__init__` so that the compiled graph keeps its `GraphModule`."""

    def init(compiled: Any, *args: Any, **kwargs: Any) -> None:
        original(compiled, *args, **kwargs)
        compiled._tolbot_graph = next(
            (a for a in (*args, *kwargs.values()) if isinstance(a, torch.fx.GraphModule)), None
        )

    return init


def _recorded(fused_ops: FusedOps, original: Function) -> Function:
    """Wraps `CompiledFxGraph.__call__` to tape the call, if its graph is known and its inputs are plain tensors."""

    def call(compiled: Any, inputs: Any) -> Any:
        graph, given = getattr(compiled, "_tolbot_graph", None), list(inputs)
        if graph is None or not all(is_plain(x) for x in given if isinstance(x, torch.Tensor)):
            return original(compiled, inputs)
        kernel = partial(CompiledGraph, graph)
        return fused_ops.record(lambda: original(compiled, inputs), given, kernel, set(compiled.mutated_input_idxs))

    return call
