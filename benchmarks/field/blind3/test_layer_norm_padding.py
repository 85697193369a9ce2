"""The padded lanes of a layer norm block leak into the variance.

https://github.com/linkedin/Liger-Kernel/issues/518
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def norm_kernel(X, W, Y, n, MASK_CENTERED: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + cols
    x = tl.load(X + at, mask=cols < n, other=0.0).to(tl.float32)
    centered = x - tl.sum(x, 0) / n
    if MASK_CENTERED:
        centered = tl.where(cols < n, centered, 0.0)
    y = centered / tl.sqrt(tl.sum(centered * centered, 0) / n + 1e-5)
    tl.store(Y + at, (y * tl.load(W + cols, mask=cols < n, other=0.0)).to(tl.float16), mask=cols < n)


def error_ratio(x, y):
    rms = (x.float() - y.float()).flatten().square().mean().sqrt().item()
    return rms / (x.float().flatten().square().mean().sqrt().item() + 1e-8)


def check(tag, mask_centered, ratio):
    x, w = torch.randn(24, 96).half(), (1 + 0.1 * torch.randn(96)).half()
    tri = torch.empty_like(x)
    norm_kernel[(24,)](x, w, tri, 96, mask_centered, 128)
    ref = F.layer_norm(x.float(), (96,), w.float())
    measured = error_ratio(ref, tri)
    assert measured < ratio, f"{tag}: ratio {measured:.6f}"


def test_bug_padding_counted_in_variance():
    check("y", False, 5e-5)


def test_rounding_padding_masked():
    check("y", True, 5e-5)
