"""ALiBi biases held in the model's 16-bit dtype cost accuracy on long sequences, and an option for float32 biases was
added. In this rebuild the bias grows with the key's position until neighbouring keys share a value.

https://github.com/HabanaAI/vllm-fork/pull/503
"""

import torch
import torch.nn.functional as F


def attend(bias_dtype):
    heads, length, dim = 4, 1024, 32
    q, k, v = (torch.randn(heads, n, dim).half() for n in (1, length, length))
    slopes = 2.0 ** -torch.linspace(2.5, 7.5, heads)[:, None, None]
    position = torch.arange(length)
    scores = q.float() @ k.float().mT * dim**-0.5
    weights = (scores + (slopes * position).to(bias_dtype)).softmax(-1).half()
    out = (weights.float() @ v.float()).half()
    distance = slopes * (position - (length - 1))
    return out.float(), F.scaled_dot_product_attention(q.float(), k.float(), v.float(), attn_mask=distance)


def test_bug_bias_in_float16():
    actual, expected = attend(torch.float16)
    assert (actual - expected).abs().max() < 2e-3


def test_rounding_bias_in_float32():
    actual, expected = attend(torch.float32)
    assert (actual - expected).abs().max() < 5e-5
