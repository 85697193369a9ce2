"""A port of Gemma ran the exact GELU where the model was trained with the tanh form, so its logits were slightly off:
NVIDIA-NeMo/Megatron-Bridge#4661, huggingface/transformers#29402."""

import math

import numpy as np
import torch
import torch.nn.functional as F


def mlp(x, gate, up, down, approximate):
    a, b = F.linear(x, torch.cat([gate, up])).chunk(2, -1)
    return F.linear(F.gelu(a, approximate=approximate) * b, down)


def reference(x, gate, up, down):
    a = x @ gate.T
    activated = 0.5 * a * (1 + torch.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)))
    return (activated * (x @ up.T)) @ down.T


def inputs():
    torch.manual_seed(0)
    return torch.randn(16, 64), torch.randn(128, 64) / 8, torch.randn(128, 64) / 8, torch.randn(64, 128) / 11


def test_bug_exact_gelu():
    args = inputs()
    np.testing.assert_allclose(mlp(*args, "none").cpu(), reference(*args).cpu(), rtol=1e-4, atol=1e-4)


def test_rounding_tanh_gelu():
    args = inputs()
    np.testing.assert_allclose(mlp(*args, "tanh").cpu(), reference(*args).cpu())
