"""Shows the values inside PyTorch's composite operators, such as the variance in a layer norm."""

from contextlib import suppress
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class InnerValues(TorchDispatchMode):
    """Collects the values that a composite operator would hold if it were written out."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.values: list[torch.Tensor] = []
        self._open: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, since skipping it imports the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "aten" and name in ("mean", "var", "var_mean", "std"):
            x, dims = args[0], args[1] if len(args) > 1 else None
            self.values.append(x.sum(dims))
            if name != "mean":
                centred = x - x.mean(dims, keepdim=True)
                self.values += [x.mean(dims), centred, centred**2, (centred**2).sum(dims)]
        elif func in decomposition_table and not (func.is_view or func._schema.is_mutable or func in self._open):
            self._open.add(func)
            with suppress(Exception), self:  # Some decompositions work only on fake tensors.
                decomposition_table[func](*args, **kwargs)
            self._open.remove(func)
        result = func(*args, **kwargs)
        # A copy shows nothing new, and memory that was never written may hold the other side's values.
        if not (func.is_view or "empty" in name or name in ("clone", "_to_copy", "_unsafe_view")):
            tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            self.values += (x for x in tensors if x.is_floating_point() or x.is_complex())
        return result
