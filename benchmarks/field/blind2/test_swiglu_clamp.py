"""A fused SiLU-and-multiply kernel applied its clamp limit in one branch only, so the other silently ran unclamped
and the few activations beyond the limit differed from the reference.

https://github.com/sgl-project/sglang/pull/31935
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def swiglu_kernel(x_ptr, out_ptr, limit, CLAMP: tl.constexpr, D: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, D)
    gate = tl.load(x_ptr + row * 2 * D + column).to(tl.float32)
    up = tl.load(x_ptr + row * 2 * D + D + column).to(tl.float32)
    gate = gate * tl.sigmoid(gate)
    if CLAMP:
        gate = tl.minimum(gate, limit)
        up = tl.minimum(tl.maximum(up, -limit), limit)
    tl.store(out_ptr + row * D + column, (gate * up).to(tl.float16))


def activate(clamp):
    x = (2.1 * torch.randn(16, 2048)).half()
    out = torch.empty(16, 1024, dtype=torch.float16)
    swiglu_kernel[(16,)](x, out, 7.0, CLAMP=clamp, D=1024)
    gate, up = x.chunk(2, dim=-1)
    return out, F.silu(gate).clamp(max=7.0) * up.clamp(-7.0, 7.0)


def test_bug_limit_ignored():
    actual, expected = activate(clamp=False)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2)


def test_rounding_fused_against_eager():
    actual, expected = activate(clamp=True)
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=1e-4)
