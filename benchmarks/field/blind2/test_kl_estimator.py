"""The k3 estimate of KL divergence was written exp(d) - d - 1, which cancels when the policy is close to the
reference and can even go negative.

https://github.com/google/tunix/issues/2315
"""

import torch


def k3_direct(gap):
    return gap.exp() - gap - 1


def k3_expm1(gap):
    return gap.expm1() - gap


def penalties(estimator):
    reference = -3 * torch.rand(8, 64) - 0.1
    policy = reference + 1e-3 * torch.randn(8, 64)
    exact = k3_expm1(reference.double() - policy.double())
    return estimator(reference - policy).mean(-1), exact.mean(-1).float()


def test_bug_exponential_cancels():
    actual, expected = penalties(k3_direct)
    torch.testing.assert_close(actual, expected, rtol=5e-4, atol=0)


def test_rounding_expm1():
    actual, expected = penalties(k3_expm1)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
