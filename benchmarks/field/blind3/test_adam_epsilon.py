"""Adam adds epsilon before the second moment is bias-corrected.

https://github.com/facebookresearch/higher/issues/71
"""

import math

import pytest
import torch


def functional_adam(p, grads, eps_first, lr=1e-2, b1=0.9, b2=0.999, eps=1e-8):
    m, v = torch.zeros_like(p), torch.zeros_like(p)
    for t, g in enumerate(grads, start=1):
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        if eps_first:  # noqa: SIM108
            denom = (v.sqrt() + eps) / math.sqrt(1 - b2**t)
        else:
            denom = (v / (1 - b2**t)).sqrt() + eps
        p = p - lr * (m / (1 - b1**t)) / denom
    return p


def library_adam(p, grads):
    p = p.clone().requires_grad_()
    opt = torch.optim.Adam([p], lr=1e-2)
    for g in grads:
        p.grad = g.clone()
        opt.step()
    return p.detach()


def problem():
    return 0.05 * torch.randn(128), (0.03 + 0.05 * torch.rand(6, 128)) * torch.randn(6, 128).sign()


def test_bug_epsilon_before_correction():
    p, grads = problem()
    assert library_adam(p, grads).tolist() == pytest.approx(functional_adam(p, grads, True).tolist(), abs=1e-10)


def test_rounding_epsilon_after_correction():
    p, grads = problem()
    assert library_adam(p, grads).tolist() == pytest.approx(functional_adam(p, grads, False).tolist(), abs=1e-10)
