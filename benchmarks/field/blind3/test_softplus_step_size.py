"""Softplus written as log(1 + exp(x)) drops the low digits of small step sizes.

https://github.com/microsoft/onnxruntime/pull/10576
"""

import unittest

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def softplus_kernel(X, Y, COMPENSATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    e = tl.exp(tl.load(X + at))
    u = 1.0 + e
    y = tl.log(u)
    if COMPENSATE:
        y = y + (e - (u - 1.0)) / u
    tl.store(Y + at, y)


def step_sizes(x, compensate):
    y = torch.empty_like(x)
    softplus_kernel[(x.shape[0],)](x, y, compensate, x.shape[1])
    return y


class StepSizeTest(unittest.TestCase):
    def setUp(self):
        self.x = torch.empty(4, 128).uniform_(-7, -2)
        self.dt = F.softplus(self.x.double())

    def test_bug_plain_logarithm(self):
        delta = step_sizes(self.x, compensate=False).double()
        self.assertTrue(delta.sub(self.dt).div(self.dt).abs().max() < 2e-8)

    def test_rounding_compensated_logarithm(self):
        delta = step_sizes(self.x, compensate=True).double()
        self.assertTrue(delta.sub(self.dt).div(self.dt).abs().max() < 2e-8)
