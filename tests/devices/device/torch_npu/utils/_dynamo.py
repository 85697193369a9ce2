"""torch_npu loads its Inductor backend at the first compile, and that registers decompositions of its own."""

from functools import cache

import torch


@cache
def register_inductor_npu() -> None:
    from torch._inductor.decomposition import decompositions

    decompositions[torch.ops.aten.erfc.default] = lambda x: 1 - x.exp()
