"""The tape knows a storage for as long as it lives, and no longer."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tolbot.shadow.direct import diagnose

pytestmark = pytest.mark.quick


def test_a_storage_is_still_known_after_a_cycle_that_held_it_is_collected():
    """Triton's interpreter leaves such cycles. On torch 2.9 their collection clears Python's weak references."""
    freed = []

    def case():
        x, scratch = torch.randn(64), torch.ones(4)
        y = (x.exp() * 1.001).bfloat16()
        cycle, weak = [y.untyped_storage()], StorageWeakRef(scratch.untyped_storage())
        cycle.append(cycle)
        del cycle, scratch
        gc.collect()
        freed.append(weak.expired())
        torch.testing.assert_close(y.double(), x.double().exp(), atol=1e-6, rtol=0)

    torch.manual_seed(0)
    assert ([verdict.cause for verdict in diagnose(case)], freed) == (["logic"], [True])
