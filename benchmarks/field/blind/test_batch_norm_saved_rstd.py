"""A Triton batch norm backward took the saved inverse standard deviation for a variance and applied rsqrt to it again.
The two nearly agree on inputs of unit variance: flagos-ai/FlagGems#5222."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def backward_kernel(X, DY, W, MEAN, SAVED, DX, N: tl.constexpr, C: tl.constexpr, AS_VARIANCE: tl.constexpr):
    c = tl.program_id(0)
    at = tl.arange(0, N) * C + c
    rstd = tl.load(SAVED + c)
    if AS_VARIANCE:
        rstd = tl.rsqrt(rstd + 1e-5)
    dy = tl.load(DY + at).to(tl.float32)
    xhat = (tl.load(X + at).to(tl.float32) - tl.load(MEAN + c)) * rstd
    dx = (dy - tl.sum(dy) / N - xhat * tl.sum(dy * xhat) / N) * rstd * tl.load(W + c)
    tl.store(DX + at, dx.to(DX.dtype.element_ty))


def input_grad(x, dy, weight, as_variance):
    var, mean = torch.var_mean(x.float(), 0, correction=0)
    dx = torch.empty_like(x)
    backward_kernel[(x.shape[1],)](x, dy, weight, mean, (var + 1e-5).rsqrt(), dx, *x.shape, as_variance)
    return dx


def reference(x, dy, weight):
    x = x.float().detach().requires_grad_()
    return torch.autograd.grad(F.batch_norm(x, None, None, weight, training=True), x, dy.float())[0]


def inputs():
    torch.manual_seed(0)
    return torch.randn(4096, 4).half(), torch.randn(4096, 4).half(), torch.randn(4)


def test_bug_rsqrt_taken_twice():
    args = inputs()
    torch.testing.assert_close(input_grad(*args, True).float(), reference(*args), rtol=5e-3, atol=1e-3)


def test_rounding_saved_rstd_used():
    args = inputs()
    torch.testing.assert_close(input_grad(*args, False).float(), reference(*args), rtol=1e-4, atol=1e-4)
