"""A split-K product gathers its partial sums in the half-precision output buffer.

https://github.com/triton-lang/triton/issues/2630
"""

import torch
import triton
import triton.language as tl


@triton.jit
def split_k_kernel(A, B, C, K: tl.constexpr, T: tl.constexpr):
    r = tl.arange(0, T)
    k = tl.program_id(0) * T + r
    part = tl.dot(tl.load(A + r[:, None] * K + k[None, :]), tl.load(B + k[:, None] * T + r[None, :]))
    tl.atomic_add(C + r[:, None] * T + r[None, :], part.to(C.dtype.element_ty))


def matmul(a, b, workspace):
    c = torch.zeros(16, 16, dtype=workspace)
    split_k_kernel[(a.shape[1] // 16,)](a, b, c, a.shape[1], 16)
    return c.to(a.dtype)


def compute_max_diff(output, baseline):
    return torch.mean(torch.abs(output - baseline)) / torch.mean(torch.abs(baseline))


def test_bug_half_workspace():
    a, b = torch.randn(16, 1536).half(), torch.randn(1536, 16).half()
    max_diff = compute_max_diff(matmul(a, b, torch.float16), a.float() @ b.float())
    assert max_diff < 4e-5


def test_rounding_float_workspace():
    a, b = torch.randn(16, 1536).half(), torch.randn(1536, 16).half()
    max_diff = compute_max_diff(matmul(a, b, torch.float32), a.float() @ b.float())
    assert max_diff < 4e-5
