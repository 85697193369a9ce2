"""Split-KV attention put the sink logit into the softmax denominator twice when the window left the first split empty:
once from that split and once from the first split with work. Recast here in Triton: ROCm/rocm-libraries#12227,
ROCm/rocm-libraries#12229."""

import torch
import triton
import triton.language as tl


@triton.jit
def split_kernel(Q, K, V, SINK, PART, LSE, first, N: tl.constexpr, D: tl.constexpr, RESEED: tl.constexpr):
    head, split = tl.program_id(0), tl.program_id(1)
    n, d = split * N + tl.arange(0, N), tl.arange(0, D)
    q = tl.load(Q + head * D + d).to(tl.float32)
    k = tl.load(K + n[:, None] * D + d[None, :]).to(tl.float32)
    v = tl.load(V + n[:, None] * D + d[None, :]).to(tl.float32)
    scores = tl.where(n >= first, tl.sum(k * q[None, :], 1) * D**-0.5, float("-inf"))
    seeded = split == 0
    if RESEED:
        seeded = seeded | (split == first // N)
    sink = tl.where(seeded, tl.load(SINK + head), float("-inf"))
    top = tl.maximum(tl.max(scores), sink)
    p = tl.exp(scores - top)
    total = tl.sum(p) + tl.exp(sink - top)
    slot = head * tl.num_programs(1) + split
    tl.store(PART + slot * D + d, tl.sum(p[:, None] * v, 0) / total)
    tl.store(LSE + slot, top + tl.log(total))


def attend(q, k, v, sink, first, reseed):
    heads, dim = q.shape
    part, lse = torch.empty(heads, 4, dim), torch.empty(heads, 4)
    split_kernel[(heads, 4)](q, k, v, sink, part, lse, first, len(k) // 4, dim, reseed)
    return (lse.softmax(1)[..., None] * part).sum(1).to(q.dtype)


def reference(q, k, v, sink, first):
    scores = q.float() @ k[first:].float().T * q.shape[1] ** -0.5
    return torch.cat([scores, sink[:, None]], 1).softmax(1)[:, :-1] @ v[first:].float()


def inputs():
    torch.manual_seed(0)
    return torch.randn(4, 16).half(), torch.randn(256, 16).half(), torch.randn(256, 16).half(), torch.randn(4), 80


def test_bug_sink_counted_twice():
    args = inputs()
    torch.testing.assert_close(attend(*args, True).float(), reference(*args), rtol=2e-3, atol=2e-4)


def test_rounding_sink_counted_once():
    args = inputs()
    torch.testing.assert_close(attend(*args, False).float(), reference(*args), rtol=1e-4, atol=1e-5)
