"""An expert split over four ranks sums float16 partial products, where the reference does one matmul. The test was
relaxed: NVIDIA/TensorRT-LLM#12244."""

import torch
import torch.nn.functional as F


def expert(x, gate, up, down):
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def test_rounding_partials_summed_in_float16():
    torch.manual_seed(0)
    x = torch.randn(16, 64).half()
    gate, up = (torch.randn(2, 256, 64) / 4).half()
    down = (torch.randn(64, 256) / 4).half()
    got = sum(expert(x, *shard) for shard in zip(gate.chunk(4), up.chunk(4), down.chunk(4, 1), strict=False))
    torch.testing.assert_close(got, expert(x, gate, up, down), atol=1e-3, rtol=1e-3)
