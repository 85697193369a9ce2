"""A sharded batch norm feeds the biased variance into its running estimate.

https://github.com/ml-explore/mlx/pull/3817
"""

import unittest

import torch
import torch.nn.functional as F

CHANNELS = 64


def sharded_running_var(x, bessel, momentum=0.1):
    shards = x.chunk(4)
    n = x.numel() // CHANNELS
    mean = sum(s.sum((0, 2, 3)) for s in shards) / n
    spread = sum((s - mean[:, None, None]).square().sum((0, 2, 3)) for s in shards)
    return torch.ones(CHANNELS) * (1 - momentum) + momentum * spread / (n - 1 if bessel else n)


class RunningStatsTest(unittest.TestCase):
    def compare(self, bessel):
        x = 2 * torch.randn(8, CHANNELS, 32, 32) + 0.2
        mean, var = torch.zeros(CHANNELS), torch.ones(CHANNELS)
        F.batch_norm(x, mean, var, training=True)
        merged = sharded_running_var(x, bessel)
        for c in range(CHANNELS):
            self.assertAlmostEqual(var[c].item(), merged[c].item(), places=8, msg=f"channel {c}")

    def test_bug_biased_estimate(self):
        self.compare(bessel=False)

    def test_rounding_unbiased_estimate(self):
        self.compare(bessel=True)
