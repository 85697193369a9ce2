"""A fused RAdam worked out its rectification scalars in float32. They are a small difference of two terms near 2000,
so the first rectified steps had the wrong length; the fix computes them in double.

https://github.com/ooples/AiDotNet.Tensors/pull/960
"""

import torch


def radam_step(p, g, m, v, step, lr, scalar_dtype):
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    beta2 = torch.tensor(0.999, dtype=scalar_dtype)
    bias2 = 1 - beta2**step
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / bias2
    update = m / (1 - 0.9**step)
    if rho > 5:
        rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).sqrt()
        update = update * (rectifier * bias2.sqrt()).float() / (v.sqrt() + 1e-8)
    p.sub_(update, alpha=lr)


def optimise(scalar_dtype):
    p = 0.02 * torch.randn(256)
    twin = torch.nn.Parameter(p.clone())
    optimiser = torch.optim.RAdam([twin], lr=0.05)
    m, v = torch.zeros(256), torch.zeros(256)
    for step in range(1, 13):
        twin.grad = 0.1 * torch.randn(256)
        radam_step(p, twin.grad, m, v, step, 0.05, scalar_dtype)
        optimiser.step()
    return p, twin.detach()


def test_bug_scalars_in_float32():
    actual, expected = optimise(torch.float32)
    assert torch.allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_rounding_scalars_in_float64():
    actual, expected = optimise(torch.float64)
    assert torch.allclose(actual, expected, rtol=0, atol=1e-10)
