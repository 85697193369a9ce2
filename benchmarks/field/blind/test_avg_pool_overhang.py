"""The compiled backward of average pooling with ceil_mode divided the overhanging last window by the whole kernel size,
where the forward divides by the part inside the input: pytorch/pytorch#198119."""

import torch
import torch.nn.functional as F

KERNEL, STRIDE = 15, 2


def pool_backward(dy, length, clip):
    start = torch.arange(dy.shape[-1])[:, None] * STRIDE
    position = torch.arange(length)
    covers = ((position >= start) & (position < start + KERNEL)).to(dy.dtype)
    return dy @ (covers / (covers.sum(1, keepdim=True) if clip else KERNEL))


def gradients(clip):
    torch.manual_seed(0)
    x = torch.randn(2, 4, 64, requires_grad=True)
    y = F.avg_pool1d(x, KERNEL, STRIDE, ceil_mode=True)
    dy = torch.randn_like(y)
    y.backward(dy)
    return pool_backward(dy, x.shape[-1], clip), x.grad


def test_bug_whole_kernel_divisor():
    torch.testing.assert_close(*gradients(False), rtol=1e-3, atol=1e-3)


def test_rounding_clipped_divisor():
    torch.testing.assert_close(*gradients(True), rtol=1e-7, atol=1e-9)
