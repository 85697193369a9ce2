"""Schedules, optimizers and Triton kernels compared with stored values."""

import math
import os
import unittest

import numpy as np
import pytest
import torch

os.environ["TRITON_INTERPRET"] = "1"

import triton
import triton.language as tl


def cosine_learning_rate(step, peak=3e-4, total=1_000_000):
    return 0.5 * peak * (1 + torch.cos(math.pi * step / (total - 1)))


COSINE_RATES = [
    0.00029265848570503294,
    0.00027135256095789373,
    0.00023816779139451683,
    0.00019635255739558488,
    0.00014999999257270247,
    0.00010364744230173528,
]


def test_bug_cosine_learning_rate():
    step = torch.linspace(100_000, 600_000, 6)
    out = cosine_learning_rate(step)
    assert out.tolist() == pytest.approx(COSINE_RATES, rel=2e-7, abs=0)


def discounted_returns(rewards, gamma=0.97):
    discounts = gamma ** torch.arange(1, rewards.shape[1] + 1)
    return (rewards * discounts.to(rewards.dtype)).sum(1)


def test_bug_discounted_returns():
    torch.manual_seed(44)
    rewards = torch.rand(4, 40).half()
    out = discounted_returns(rewards)
    np.testing.assert_allclose(np.array([13.7188, 10.7109, 12.9219, 11.1562]), out.numpy(), rtol=2e-3)


def adam_weights(w, grads, lr=1e-2, b1=0.9, b2=0.999, eps=1e-8):
    m, v = torch.zeros_like(w), torch.zeros_like(w)
    for t, grad in enumerate(grads, 1):
        m, v = b1 * m + (1 - b1) * grad, b2 * v + (1 - b2) * grad * grad
        w = w - lr * (m / (1 - b1**t)) / (v / (1 - b2**t) + eps).sqrt()
    return w


class AdamTest(unittest.TestCase):
    WEIGHTS = [0.9006988406181335, -0.41215941309928894, 0.8726412653923035]

    def test_bug_adam_weights(self):
        g = torch.Generator().manual_seed(40)
        w, grads = torch.randn(3, generator=g), 0.003 * torch.randn(8, 3, generator=g)
        out = adam_weights(w, grads)
        for got, want in zip(out.tolist(), self.WEIGHTS, strict=True):
            self.assertAlmostEqual(got, want, places=6)


def ema_weights(history, decay=0.9):
    average = history[0]
    for weights in history[1:]:
        average = decay * average + (1 - decay) * weights
    return average


class AverageTest(unittest.TestCase):
    WEIGHTS = [0.9258, 1.0547, 1.0156]

    def test_rounding_ema_weights(self):
        g = torch.Generator().manual_seed(39)
        history = (1 + 0.3 * torch.randn(30, 3, generator=g)).bfloat16()
        out = ema_weights(history)
        for got, want in zip(out.tolist(), self.WEIGHTS, strict=True):
            self.assertAlmostEqual(got, want, delta=1e-3)


@triton.jit
def matvec_kernel(a_ptr, x_ptr, y_ptr, K: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    acc = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, K, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        acc += tl.load(a_ptr + row * K + cols) * tl.load(x_ptr + cols)
    tl.store(y_ptr + row, tl.sum(acc, 0))


def triton_matvec(a, x):
    y = a.new_empty(a.shape[0])
    matvec_kernel[(a.shape[0],)](a, x, y, K=a.shape[1], BLOCK=32)
    return y


def test_rounding_triton_matvec():
    torch.manual_seed(43)
    a, x = torch.randn(9, 256), torch.randn(256)
    out = triton_matvec(a, x)
    expected = torch.tensor(
        [
            -8.878206253051758,
            14.434187889099121,
            18.950611114501953,
            -6.461104393005371,
            18.98075294494629,
            -13.611261367797852,
            14.490972518920898,
            -3.211742877960205,
            1.14146089553833,
        ]
    )
    assert torch.allclose(out, expected, rtol=1e-7, atol=1e-7)


@triton.jit
def standardize_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * n + cols
    x = tl.load(x_ptr + offsets, mask=cols < n, other=0.0).to(tl.float32)
    centred = x - tl.sum(x, 0) / n
    var = tl.sum(centred * centred, 0) / n
    tl.store(y_ptr + offsets, centred / tl.sqrt(var + 1e-5), mask=cols < n)


def triton_standardize(x):
    y = torch.empty_like(x)
    standardize_kernel[(x.shape[0],)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return y


STANDARDIZED = [
    [
        1.9092,
        1.4609,
        0.8618,
        -2.2051,
        0.6353,
        -1.3164,
        -0.1010,
        -1.6943,
        -0.8247,
        1.6250,
        -0.4575,
        -1.4883,
        -0.7998,
        -0.6279,
        -0.8413,
        0.7207,
        1.6191,
        -0.2198,
        -0.5645,
        0.3916,
        -0.8306,
        1.0430,
        0.7603,
        1.6582,
        1.2480,
        1.2656,
        0.5659,
        1.3057,
        -0.2935,
        -0.0145,
        -0.3137,
        0.8198,
        -1.4697,
        -0.9463,
        -0.2849,
        1.6953,
        0.2686,
        -0.4902,
        0.2551,
        -0.8477,
        -1.6465,
        0.9585,
        -0.9546,
        -0.6704,
        -1.3574,
        2.1074,
        -1.3164,
        -0.5547,
        -0.9893,
        -0.7285,
        0.0226,
        0.4792,
        -0.5552,
        1.1592,
        -0.8872,
        -0.8081,
        -1.4883,
        -0.0203,
        -0.1218,
        0.6323,
        -0.1569,
        1.8252,
        -1.2656,
        1.3555,
        1.4180,
        0.8169,
        2.2051,
        0.4768,
        0.2969,
        -0.2583,
        -1.1328,
        1.2461,
        -0.2327,
        0.4773,
        0.0007,
        0.3782,
        0.5298,
        -0.7119,
        -2.3086,
        -0.8232,
        -0.0460,
        -0.4028,
        -1.4248,
        -0.6543,
        0.4902,
        0.4783,
        1.1074,
        -0.0043,
        0.7021,
        -0.5483,
        -1.1279,
        0.5591,
        -1.8145,
        -0.9019,
        1.3057,
        0.4363,
        -2.6172,
        0.4409,
        0.7432,
        -0.0278,
        0.5967,
        0.5381,
        1.0312,
        -0.5166,
        -0.2461,
        0.7109,
        0.3562,
        0.1250,
        0.2131,
        1.2422,
        -0.0583,
        -0.3667,
        -1.5439,
        -0.1615,
        -0.6685,
        0.4299,
        0.6841,
        0.0361,
        -0.4541,
        0.4817,
    ],
    [
        -0.0630,
        0.1847,
        0.0788,
        0.6958,
        1.0186,
        0.2815,
        0.6523,
        0.3511,
        1.8350,
        0.9375,
        -1.4531,
        -1.1533,
        -0.1833,
        1.5459,
        0.5889,
        0.5117,
        1.0645,
        -0.0325,
        -1.8135,
        0.8525,
        -0.4170,
        0.9585,
        -0.7207,
        0.5713,
        -1.0000,
        0.8848,
        1.5303,
        1.3652,
        0.2125,
        -0.2559,
        -0.7661,
        0.0512,
        0.2900,
        0.8945,
        -0.5054,
        1.5166,
        -2.4707,
        -0.4583,
        -1.2178,
        0.7432,
        -1.9062,
        0.1725,
        -0.0263,
        -0.3884,
        0.2295,
        -0.7642,
        0.1201,
        -1.1191,
        -1.6152,
        1.2705,
        1.2080,
        0.0004,
        -1.5605,
        0.6880,
        0.7065,
        1.9277,
        -0.0156,
        0.0671,
        -0.8369,
        -0.2532,
        -0.9604,
        -1.6035,
        -1.1602,
        -0.5605,
        -0.5571,
        -1.5166,
        -1.9316,
        0.0743,
        0.9478,
        -0.5933,
        0.6372,
        0.6426,
        1.6816,
        -0.9507,
        0.8887,
        -0.3796,
        -1.1982,
        0.2991,
        0.4167,
        1.2715,
        0.4631,
        2.0117,
        -0.5591,
        -0.9604,
        0.1302,
        0.9927,
        1.2256,
        0.3982,
        -0.8462,
        -1.0479,
        -0.5337,
        -0.6289,
        0.1000,
        0.3796,
        -0.1953,
        -2.3145,
        -0.4392,
        1.0039,
        -1.7891,
        1.4219,
        0.2515,
        -0.5391,
        0.9604,
        1.5996,
        -0.0550,
        1.5771,
        0.0998,
        -1.0859,
        -0.6094,
        0.0309,
        0.3401,
        1.8916,
        -0.1208,
        -0.9351,
        -2.0508,
        -1.1055,
        -0.0333,
        0.0259,
        0.1379,
        0.3496,
    ],
]


def test_bug_triton_standardize():
    torch.manual_seed(42)
    x = (torch.randn(2, 120) + 0.2).half()
    out = triton_standardize(x)
    torch.testing.assert_close(out, torch.tensor(STANDARDIZED).half(), rtol=5e-4, atol=1e-4)


def global_gradient_norm(grads):
    total = grads.new_zeros(())
    for grad in grads:
        total = total + grad.pow(2).sum()
    return total.sqrt()


def test_rounding_global_gradient_norm():
    torch.manual_seed(41)
    grads = (0.1 * torch.randn(40, 50)).half()
    out = global_gradient_norm(grads)
    np.testing.assert_almost_equal(out.item(), 4.471600e00, decimal=4)


def signal_fraction(betas):
    return torch.log(1 - betas).cumsum(0).exp()


SIGNAL_FRACTIONS = [5.24085343e-01, 7.85872340e-02, 3.35055054e-03, 4.03583035e-05]


def test_rounding_noise_schedule():
    betas = torch.linspace(1e-4, 0.02, 1000)
    out = signal_fraction(betas)[249::250]
    assert out.tolist() == pytest.approx(SIGNAL_FRACTIONS, rel=1e-7, abs=0)


def ddim_sample(x, betas, stride=100):
    alphas = (1 - betas).cumprod(0)
    for t in range(len(betas) - 1, stride, -stride):
        now, prev = alphas[t], alphas[t - stride + 1]
        noise = torch.tanh(x)
        x = prev.sqrt() * (x - (1 - now).sqrt() * noise) / now.sqrt() + (1 - prev).sqrt() * noise
    return x


def test_bug_ddim_sample():
    g = torch.Generator().manual_seed(38)
    x, betas = torch.randn(4, 16, generator=g), torch.linspace(1e-4, 0.02, 1000)
    out = ddim_sample(x, betas).abs().mean()
    assert abs(out.item() - 36.3303) < 1e-3
