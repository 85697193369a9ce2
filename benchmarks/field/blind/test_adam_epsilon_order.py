"""An AdamW added epsilon before the second moment's bias correction, which makes epsilon many times larger in the first
steps. Fixed by correcting first: karpathy/nanochat#304."""

import math

import torch


def adam(param, grads, correct_first, lr=1e-2, eps=1e-8):
    m, v = torch.zeros_like(param), torch.zeros_like(param)
    for step, grad in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * grad
        v = 0.999 * v + 0.001 * grad * grad
        first, second = 1 - 0.9**step, 1 - 0.999**step
        if correct_first:
            param = param - lr / first * m / ((v / second).sqrt() + eps)
        else:
            param = param - lr * math.sqrt(second) / first * m / (v.sqrt() + eps)
    return param


def reference(param, grads):
    param, m, v = param.clone(), torch.zeros_like(param), torch.zeros_like(param)
    for step, grad in enumerate(grads, 1):
        m.lerp_(grad, 0.1)
        v.lerp_(grad.square(), 0.001)
        param.addcdiv_(m / (1 - 0.9**step), v.sqrt() / math.sqrt(1 - 0.999**step) + 1e-8, value=-1e-2)
    return param


def inputs():
    torch.manual_seed(0)
    return 0.1 * torch.randn(16, 16), 1e-2 * torch.randn(8, 16, 16)


def test_bug_epsilon_before_correction():
    param, grads = inputs()
    torch.testing.assert_close(adam(param, grads, False), reference(param, grads))


def test_rounding_epsilon_after_correction():
    param, grads = inputs()
    torch.testing.assert_close(adam(param, grads, True), reference(param, grads), rtol=1e-7, atol=1e-9)
