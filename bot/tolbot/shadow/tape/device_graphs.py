"""Notes each replay of a CUDA or NPU graph, whose kernels all bypass the dispatcher."""

from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch

from tolbot.shadow.tape.fused_ops import FusedOps
from tolbot.tensors.internals.import_hooks import patch_in_place
from tolbot.tensors.internals.monkeypatch import Function

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph", "accelerator": "Graph"}


def install(fused_ops: FusedOps, stack: ExitStack) -> None:
    """Patches `replay`. One inside a compiled function is not noted, since that is taped as a whole."""

    def noting(original: Function) -> Function:
        def replay(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            fused_ops.run_guarded(fused_ops.storages.note_device_graph)
            return result

        return replay

    classes = (getattr(vars(torch).get(module), name, None) for module, name in _GRAPH_CLASSES.items())
    for method in {getattr(graph, "replay", None) for graph in classes}:
        if isinstance(method, FunctionType):
            patch_in_place(stack, method, noting)
