"""A YaRN rotary embedding left the ends of its correction range fractional, where the reference rounds them outward
by default, so the blended middle frequencies were slightly off.

https://github.com/keras-team/keras-hub/pull/2981
"""

import math

import torch

DIM, BASE, CONTEXT, FACTOR = 64, 10000.0, 4096, 4.0


def pair_with(turns):
    return DIM * math.log(CONTEXT / (2 * math.pi * turns)) / (2 * math.log(BASE))


def angles(length, round_range, dtype):
    low, high = pair_with(32), pair_with(1)
    if round_range:
        low, high = math.floor(low), math.ceil(high)
    pair = torch.arange(DIM // 2, dtype=dtype)
    ramp = ((pair - low) / (high - low)).clamp(0, 1)
    return torch.arange(length, dtype=dtype)[:, None] * BASE ** (-2 * pair / DIM) * (1 - ramp + ramp / FACTOR)


def rotate(round_range):
    x = torch.randn(2, 16, DIM)
    first, second = x.chunk(2, dim=-1)
    theta = angles(16, round_range, torch.float32)
    out = torch.cat([first * theta.cos() - second * theta.sin(), second * theta.cos() + first * theta.sin()], dim=-1)
    turned = torch.complex(first.double(), second.double()) * torch.exp(1j * angles(16, True, torch.float64))
    return out, torch.cat([turned.real, turned.imag], dim=-1).float()


def test_bug_fractional_range():
    actual, expected = rotate(round_range=False)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_rounding_rounded_range():
    actual, expected = rotate(round_range=True)
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)
