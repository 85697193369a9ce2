"""Normalised linear attention took the running sum of its keys outside autograd, so the keys' gradient lacked the
denominator's part while the output was right: fla-org/flash-linear-attention#875."""

import torch
import torch.nn.functional as F


def attention(q, k, v, tracked):
    state = (k[..., None] * v[..., None, :]).cumsum(1)
    keys = (k if tracked else k.detach()).cumsum(1)
    return torch.einsum("btd,btde->bte", q, state) / (q * keys).sum(-1, keepdim=True)


def reference(q, k, v):
    scores = (q @ k.mT).tril()
    return scores @ v / scores.sum(-1, keepdim=True)


def key_grads(tracked):
    torch.manual_seed(0)
    q, k, v, dy = torch.randn(4, 2, 64, 16)
    q, k = F.elu(q) + 1, (F.elu(k) + 1).requires_grad_()
    return [torch.autograd.grad(out, k, dy)[0] for out in (attention(q, k, v, tracked), reference(q, k, v))]


def test_bug_denominator_detached():
    torch.testing.assert_close(*key_grads(False), rtol=1e-2, atol=1e-2)


def test_rounding_denominator_tracked():
    actual, expected = key_grads(True)
    assert torch.allclose(actual, expected, rtol=1e-6, atol=1e-9)
