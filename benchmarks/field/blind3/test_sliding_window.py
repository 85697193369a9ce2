"""An inclusive left window is given the full window size, so each query sees one key too many.

https://github.com/huggingface/transformers/issues/39408
"""

import torch
import torch.nn.functional as F

SEQ, WINDOW = 320, 256


def local_attention(q, k, v, left):
    lag = torch.arange(SEQ)[:, None] - torch.arange(SEQ)
    scores = (q.float() @ k.float().mT) * q.shape[-1] ** -0.5
    p = scores.masked_fill((lag < 0) | (lag > left), -torch.inf).softmax(-1)
    return p.to(v.dtype) @ v


def dense_attention(q, k, v, dtype):
    keep = torch.ones(SEQ, SEQ, dtype=torch.bool).tril().triu(1 - WINDOW)
    return F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), attn_mask=keep)


def run(left):
    q, k, v = (0.5 * torch.randn(3, 1, 2, SEQ, 16)).bfloat16()
    return local_attention(q, k, v, left), dense_attention(q, k, v, torch.half), dense_attention(q, k, v, torch.float)


def test_bug_window_one_too_wide():
    out, out_pt, out_ref = run(left=WINDOW)
    assert (out - out_ref).abs().mean().item() <= 2 * (out_pt - out_ref).abs().mean().item()


def test_rounding_window_exact():
    out, out_pt, out_ref = run(left=WINDOW - 1)
    assert (out - out_ref).abs().mean().item() <= 2 * (out_pt - out_ref).abs().mean().item()
