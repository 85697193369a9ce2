"""Workers that live through all the tests of a class. A name gives the cause."""

import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcContinuousTest


class TestSums(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls, *_):
        return "gloo"

    def by_rows(self, scale=1.0, atol=1e-4):
        torch.manual_seed(0)
        x, w = torch.randn(256, 64).half(), torch.randn(64, 256).half()
        out = x.chunk(2, 1)[self.rank] @ w.chunk(2)[self.rank] * (scale if self.rank else 1.0)
        dist.all_reduce(out)
        self.assertEqual(out.float(), x.float() @ w.float(), atol=atol, rtol=0)

    def test_in_lasting_workers(self):
        self.by_rows(atol=0.1)

    def test_rounding__in_a_later_test(self):
        self.by_rows()
