"""A block-wise Triton RMSNorm backward reduced each block of the weight gradient in 16 bits before adding it to the
float32 total. Fixed by widening before tl.sum (bfloat16 in the thread, float16 here): linkedin/Liger-Kernel#950."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def weight_grad_kernel(X, DY, DW, M: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, WIDEN: tl.constexpr):
    d = tl.arange(0, D)
    dw = tl.zeros((D,), tl.float32)
    for start in range(0, M, ROWS):
        at = (start + tl.arange(0, ROWS))[:, None] * D + d[None, :]
        x, dy = tl.load(X + at).to(tl.float32), tl.load(DY + at)
        xhat = x * tl.rsqrt(tl.sum(x * x, 1) / D + 1e-6)[:, None]
        terms = dy * xhat.to(dy.dtype)
        if WIDEN:
            terms = terms.to(tl.float32)
        dw += tl.sum(terms, 0)
    tl.store(DW + d, dw.to(DW.dtype.element_ty))


def weight_grad(x, dy, widen):
    dw = x.new_empty(x.shape[1])
    weight_grad_kernel[(1,)](x, dy, dw, *x.shape, 256, widen)
    return dw


def reference(x, dy):
    weight = torch.ones(x.shape[1], requires_grad=True)
    F.rms_norm(x.float(), weight.shape, weight, 1e-6).backward(dy.float())
    return weight.grad.to(x.dtype)


def inputs():
    torch.manual_seed(0)
    return torch.randn(2, 1024, 64).half()


def test_bug_block_summed_in_half():
    x, dy = inputs()
    torch.testing.assert_close(weight_grad(x, dy, False), reference(x, dy), rtol=2e-3, atol=5e-2)


def test_rounding_block_summed_in_float():
    x, dy = inputs()
    torch.testing.assert_close(weight_grad(x, dy, True), reference(x, dy), rtol=1e-3, atol=1e-3)
