"""A tanh-squashed Gaussian policy corrected its log-probability with log(1 - a**2 + eps), which loses its digits as
the action saturates. The fix works from the value before the tanh.

https://github.com/rail-berkeley/rlkit/issues/37
"""

import math

import torch
import torch.nn.functional as F


def log_det_from_action(raw):
    action = torch.tanh(raw)
    return torch.log(1 - action * action + 1e-6)


def log_det_from_raw(raw):
    return 2 * (math.log(2) - raw - F.softplus(-2 * raw))


def log_probs(log_det):
    mean = torch.randn(128, 6)
    raw = mean + 0.7 * torch.randn(128, 6)
    base = -0.5 * ((raw - mean) / 0.7) ** 2 - math.log(0.7 * math.sqrt(2 * math.pi))
    exact = base.double() + 2 * raw.double().cosh().log()
    return (base - log_det(raw)).sum(-1), exact.sum(-1).float()


def test_bug_saturated_action():
    actual, expected = log_probs(log_det_from_action)
    torch.testing.assert_close(actual, expected)


def test_rounding_softplus_form():
    actual, expected = log_probs(log_det_from_raw)
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)
