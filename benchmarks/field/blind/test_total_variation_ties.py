"""The gradient of a Triton total variation loss had two branches, so where both distributions are equal, as in padded
vocabulary slots, it gave the negative value in place of zero: linkedin/Liger-Kernel#1373."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def backward_kernel(P, Q, DLOSS, DP, count, V: tl.constexpr, TIES: tl.constexpr):
    at = tl.program_id(0) * V + tl.arange(0, V)
    p, q = tl.load(P + at), tl.load(Q + at)
    slope = tl.where(p > q, 0.5, -0.5)
    if TIES:
        slope = tl.where(p == q, 0.0, slope)
    tl.store(DP + at, slope * (tl.load(DLOSS) / count))


class TotalVariation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p, q, ties):
        ctx.save_for_backward(p, q)
        ctx.ties = ties
        return 0.5 * (p - q).abs().mean()

    @staticmethod
    def backward(ctx, dloss):
        p, q = ctx.saved_tensors
        dp = torch.empty_like(p)
        backward_kernel[(len(p),)](p, q, dloss.float(), dp, p.numel(), p.shape[1], ctx.ties)
        return dp, None, None


def gradients(dtype, ties):
    torch.manual_seed(0)
    p, q = F.pad(torch.randn(2, 12, 509).softmax(-1), (0, 3)).to(dtype)
    ours, theirs = p.clone().requires_grad_(), p.float().clone().requires_grad_()
    TotalVariation.apply(ours, q, ties).backward()
    ((theirs - q.float()).abs() / 2).mean().backward()
    return ours.grad.float(), theirs.grad


def test_bug_gradient_at_ties():
    torch.testing.assert_close(*gradients(torch.float32, False), rtol=1e-5, atol=1e-6)


def test_rounding_zero_at_ties():
    torch.testing.assert_close(*gradients(torch.float16, True), rtol=1e-5, atol=1e-8)
