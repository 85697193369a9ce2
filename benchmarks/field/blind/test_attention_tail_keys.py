"""Keys that only pad the last block were left in the softmax, where they take a share of the weight and shrink the
output. The cure is a score of -inf for them. Recast here in Triton: hw-native-sys/simpler#72, and a review comment on
NVIDIA/TensorRT-LLM#18111."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def attention_kernel(Q, K, V, OUT, N: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, MASK: tl.constexpr):
    d = tl.arange(0, D)
    rows = (tl.program_id(0) * 16 + tl.arange(0, 16))[:, None] * D + d[None, :]
    q = tl.load(Q + rows)
    top = tl.full((16,), float("-inf"), tl.float32)
    total = tl.zeros((16,), tl.float32)
    acc = tl.zeros((16, D), tl.float32)
    for start in range(0, N, BLOCK):
        n = start + tl.arange(0, BLOCK)
        k = tl.load(K + n[:, None] * D + d[None, :], mask=n[:, None] < N, other=0.0)
        v = tl.load(V + n[:, None] * D + d[None, :], mask=n[:, None] < N, other=0.0)
        scores = tl.dot(q, tl.trans(k)) * D**-0.5
        if MASK:
            scores = tl.where(n[None, :] < N, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, carry = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * carry + tl.sum(p, 1)
        acc = acc * carry[:, None] + tl.dot(p.to(v.dtype), v)
        top = new_top
    tl.store(OUT + rows, (acc / total[:, None]).to(OUT.dtype.element_ty))


def attention(q, k, v, mask):
    out = torch.empty_like(q)
    attention_kernel[(len(q) // 16,)](q, k, v, out, len(k), q.shape[1], 64, mask)
    return out


def reference(q, k, v):
    return F.scaled_dot_product_attention(q[None].float(), k[None].float(), v[None].float())[0].to(q.dtype)


def inputs():
    torch.manual_seed(0)
    return [torch.randn(n, 64).half() for n in (32, 250, 250)]


def test_bug_padding_in_denominator():
    q, k, v = inputs()
    torch.testing.assert_close(attention(q, k, v, False), reference(q, k, v), rtol=1e-3, atol=1e-3)


def test_rounding_padding_masked():
    q, k, v = inputs()
    torch.testing.assert_close(attention(q, k, v, True), reference(q, k, v))
