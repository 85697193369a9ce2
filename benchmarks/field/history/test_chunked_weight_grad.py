"""Fused linear cross entropy summed the weight gradient in bfloat16, one chunk of tokens at a time, so the error grew
with the number of chunks. Fixed with a float32 accumulator: fla-org/flash-linear-attention#874,
linkedin/Liger-Kernel#1391."""

import torch
import torch.nn.functional as F


def weight_grad(hidden, weight, labels, chunk, buffer):
    total = torch.zeros_like(weight, dtype=buffer)
    for h, y in zip(hidden.split(chunk), labels.split(chunk), strict=False):
        delta = (h @ weight.T).float().softmax(-1) - F.one_hot(y, len(weight))
        total += delta.to(h.dtype).T @ h
    return total.to(weight.dtype)


def both(buffer):
    torch.manual_seed(0)
    hidden = torch.randn(1024, 32).bfloat16()
    weight = (torch.randn(48, 32) * 0.2).bfloat16().requires_grad_()
    labels = torch.randint(48, (1024,))
    F.cross_entropy((hidden @ weight.T).float(), labels, reduction="sum").backward()
    return weight_grad(hidden, weight.detach(), labels, 8, buffer), weight.grad


def test_bug_bfloat16_accumulator():
    got, want = both(torch.bfloat16)
    torch.testing.assert_close(got, want, atol=5e-2, rtol=2e-2)


def test_rounding_float32_accumulator():
    got, want = both(torch.float32)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1.6e-2)
