"""The second derivative of log-sigmoid was (s - 1) * s with s = sigmoid(x), which cancels as s nears 1. The proposed
fix uses exp(-|x|): pytorch/pytorch#195545, pytorch/pytorch#195679."""

import torch


def from_sigmoid(grad, x):
    s = x.sigmoid()
    return grad * (s - 1) * s


def from_exp(grad, x):
    small = (-x.abs()).exp()
    return -grad * small / (1 + small).square()


def inputs():
    torch.manual_seed(0)
    grad, x = torch.randn(512), 3 * torch.randn(512)
    return grad, x, (-grad.double() / (2 * torch.cosh(x.double() / 2)) ** 2).float()


def test_bug_cancels_against_one():
    grad, x, expected = inputs()
    torch.testing.assert_close(from_sigmoid(grad, x), expected, rtol=1e-5, atol=0)


def test_rounding_exponential_form():
    grad, x, expected = inputs()
    torch.testing.assert_close(from_exp(grad, x), expected, rtol=1e-7, atol=0)
