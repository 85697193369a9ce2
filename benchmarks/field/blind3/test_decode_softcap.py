"""The decode kernel is launched with its logit cap switched off.

https://github.com/vllm-project/vllm-metal/issues/665
"""

import torch
import triton
import triton.language as tl


@triton.jit
def decode_kernel(Q, K, V, Out, scale, CAP: tl.constexpr, T: tl.constexpr, D: tl.constexpr):
    head, t, d = tl.program_id(0), tl.arange(0, T), tl.arange(0, D)
    tile = head * T * D + t[:, None] * D + d[None, :]
    q = tl.load(Q + head * D + d).to(tl.float32)
    s = tl.sum(tl.load(K + tile).to(tl.float32) * q[None, :], 1) * scale
    if CAP > 0:
        s = CAP * (2 * tl.sigmoid(2 * s / CAP) - 1)
    p = tl.exp(s - tl.max(s, 0))
    o = tl.sum(p[:, None] * tl.load(V + tile).to(tl.float32), 0) / tl.sum(p, 0)
    tl.store(Out + head * D + d, o.to(tl.float16))


def calc_diff(x, y):
    x, y = x.double(), y.double()
    return 1 - 2 * (x * y).sum() / (x * x + y * y).sum()


def decode(cap):
    q, (k, v) = torch.randn(8, 32).half(), torch.randn(2, 8, 64, 32).half()
    out = torch.empty_like(q)
    decode_kernel[(8,)](q, k, v, out, 32**-0.5, cap, 64, 32)
    scores = torch.einsum("hd,htd->ht", q.float(), k.float()) / 32**0.5
    return out, torch.einsum("ht,htd->hd", (50 * torch.tanh(scores / 50)).softmax(-1), v.float())


def test_bug_cap_not_passed():
    assert calc_diff(*decode(cap=0.0)) < 1e-9


def test_rounding_cap_passed():
    assert calc_diff(*decode(cap=50.0)) < 1e-9
