"""A layer norm backward cut the saved mean and rstd down to the input's 16-bit dtype, which spoils the weight gradient.
Fixed by keeping both in float32. Recast here in Triton: pytorch/pytorch#140259, pytorch/pytorch#166005."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def stats_kernel(X, MEAN, RSTD, M: tl.constexpr, D: tl.constexpr):
    m = tl.arange(0, M)
    x = tl.load(X + m[:, None] * D + tl.arange(0, D)[None, :]).to(tl.float32)
    mean = tl.sum(x, 1) / D
    centred = x - mean[:, None]
    tl.store(MEAN + m, mean)
    tl.store(RSTD + m, tl.rsqrt(tl.sum(centred * centred, 1) / D + 1e-5))


@triton.jit
def backward_kernel(X, DY, MEAN, RSTD, DW, M: tl.constexpr, D: tl.constexpr):
    m, d = tl.arange(0, M)[:, None], tl.arange(0, D)
    x, dy = tl.load(X + m * D + d[None, :]).to(tl.float32), tl.load(DY + m * D + d[None, :]).to(tl.float32)
    xhat = (x - tl.load(MEAN + m).to(tl.float32)) * tl.load(RSTD + m).to(tl.float32)
    tl.store(DW + d, tl.sum(dy * xhat, 0).to(DW.dtype.element_ty))


def weight_grad(x, dy, stats_dtype):
    mean, rstd = torch.empty(len(x), dtype=stats_dtype), torch.empty(len(x), dtype=stats_dtype)
    dw = x.new_empty(x.shape[1])
    stats_kernel[(1,)](x, mean, rstd, *x.shape)
    backward_kernel[(1,)](x, dy, mean, rstd, dw, *x.shape)
    return dw


def reference(x, dy):
    weight = torch.ones(x.shape[1], dtype=torch.float64, requires_grad=True)
    F.layer_norm(x.double(), weight.shape, weight).backward(dy.double())
    return weight.grad


def inputs():
    torch.manual_seed(0)
    return (3 + 0.5 * torch.randn(128, 64)).half(), (0.1 * torch.randn(128, 64)).half()


def test_bug_stats_saved_in_half():
    x, dy = inputs()
    torch.testing.assert_close(weight_grad(x, dy, x.dtype).double(), reference(x, dy), rtol=1e-3, atol=1e-3)


def test_rounding_stats_saved_in_float():
    x, dy = inputs()
    torch.testing.assert_close(weight_grad(x, dy, torch.float32).double(), reference(x, dy), rtol=1e-4, atol=1e-5)
