"""One NAdam path multiplied the current momentum into the look-ahead product a second time, so it disagreed with the
multi-tensor path.

https://github.com/pytorch/pytorch/pull/92699
"""

import torch


def momentum(step):
    return 0.9 * (1 - 0.5 * 0.96 ** (step * 0.004))


def run_nadam(count_twice):
    lr, product = 2e-3, 1.0
    p = torch.randn(32, 16)
    twin = torch.nn.Parameter(p.clone())
    optimiser = torch.optim.NAdam([twin], lr=lr, foreach=True)
    m, v = torch.zeros_like(p), torch.zeros_like(p)
    for step in range(1, 21):
        g = twin.grad = torch.randn_like(p)
        optimiser.step()
        now, ahead = momentum(step), momentum(step + 1)
        product *= now
        product_ahead = product * ahead * (now if count_twice else 1)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        direction = (1 - now) / (1 - product) * g + ahead / (1 - product_ahead) * m
        p = p - lr * direction / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
    return p, twin.detach()


def test_bug_momentum_counted_twice():
    actual, expected = run_nadam(count_twice=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_rounding_single_against_foreach():
    actual, expected = run_nadam(count_twice=False)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-8)
