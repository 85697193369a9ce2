"""A suite that was written for CUDA, under `transfer_to_npu`."""

import torch
from torch.nn import functional as F
from torch.testing import assert_close


def test_passes__convolution():
    x, w = torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3)
    assert_close(F.conv2d(x.cuda(), w.cuda()).cpu(), F.conv2d(x, w))


def test_rounding__half():
    x = torch.randn(64, device="cuda")
    assert_close(x.half().exp(), x.exp(), atol=1e-6, rtol=0, check_dtype=False)


def test_rounding__cast_with_to():
    """The cast is the test's own."""
    x = torch.randn(64, device="cuda")
    assert_close(x.to(torch.float16).exp().to(torch.float32), x.exp())
