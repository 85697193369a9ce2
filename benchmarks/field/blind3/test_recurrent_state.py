"""A gated recurrence narrows its state to float16 after every token.

https://github.com/ROCm/hip-ep/pull/403
"""

import torch
import triton
import triton.language as tl


@triton.jit
def scan_kernel(X, G, Y, NARROW: tl.constexpr, T: tl.constexpr, D: tl.constexpr):
    d = tl.arange(0, D)
    h = tl.zeros([D], dtype=tl.float32)
    for t in range(T):
        h = h * tl.exp(tl.load(G + t * D + d)) + tl.load(X + t * D + d).to(tl.float32)
        if NARROW:
            h = h.to(tl.float16).to(tl.float32)
        tl.store(Y + t * D + d, h.to(tl.float16))


def closed_form(x, g):
    total = g.double().cumsum(0)
    return total.exp() * (x.double() * (-total).exp()).cumsum(0)


def similarity(narrow):
    x, g = torch.randn(128, 32).half(), -0.01 * torch.rand(128, 32)
    y = torch.empty_like(x)
    scan_kernel[(1,)](x, g, y, narrow, 128, 32)
    return torch.cosine_similarity(closed_form(x, g).flatten(), y.double().flatten(), dim=0).item()


def test_bug_state_in_half():
    assert similarity(narrow=True) > 0.999999999


def test_rounding_state_in_float():
    assert similarity(narrow=False) > 0.999999999
