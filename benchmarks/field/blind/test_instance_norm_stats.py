"""A Triton instance norm got the variance back from its saved rstd by adding epsilon where it had to subtract it, so
the running variance held two epsilons too many: flagos-ai/FlagGems#4885, flagos-ai/FlagGems#4955."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

EPS = 1e-5


@triton.jit
def rstd_kernel(X, RSTD, eps: tl.constexpr, L: tl.constexpr):
    row = tl.program_id(0)
    x = tl.load(X + row * L + tl.arange(0, L))
    centred = x - tl.sum(x) / L
    tl.store(RSTD + row, tl.rsqrt(tl.sum(centred * centred) / L + eps))


@triton.jit
def update_kernel(RSTD, VAR, shift: tl.constexpr, B: tl.constexpr, C: tl.constexpr, L: tl.constexpr):
    c = tl.arange(0, C)
    rstd = tl.load(RSTD + tl.arange(0, B)[:, None] * C + c[None, :])
    var = (1 / (rstd * rstd) + shift) * L / (L - 1)
    tl.store(VAR + c, 0.9 * tl.load(VAR + c) + 0.1 * tl.sum(var, 0) / B)


def running_var(x, start, shift):
    batch, channels, length = x.shape
    rstd, var = x.new_empty(batch, channels), start.clone()
    rstd_kernel[(batch * channels,)](x, rstd, EPS, length)
    update_kernel[(1,)](rstd, var, shift, batch, channels, length)
    return var


def reference(x, start):
    var = start.clone()
    F.instance_norm(x, torch.zeros_like(var), var, momentum=0.1, eps=EPS)
    return var


def inputs():
    torch.manual_seed(0)
    return 0.2 * torch.randn(2, 16, 64), 0.02 + 0.04 * torch.rand(16)


def test_bug_epsilon_added_twice():
    x, start = inputs()
    torch.testing.assert_close(running_var(x, start, EPS), reference(x, start), rtol=1e-5, atol=1e-6)


def test_rounding_epsilon_removed():
    x, start = inputs()
    torch.testing.assert_close(running_var(x, start, -EPS), reference(x, start), rtol=1e-8, atol=1e-10)
