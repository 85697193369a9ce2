"""Sinusoidal timestep features use a frequency shift of one where the model expects none.

https://github.com/kohya-ss/sd-scripts/pull/1187
"""

import math

import numpy as np
import torch

HALF = 160


def embed(t, shift):
    rates = torch.exp(-math.log(10000) * torch.arange(HALF, dtype=torch.float32) / (HALF - shift))
    phase = t[:, None] * rates
    return torch.cat([phase.cos(), phase.sin()], dim=-1).half()


def embed_numpy(t):
    phase = np.outer(t.astype(np.float64), 10000.0 ** (-np.arange(HALF) / HALF))
    return np.concatenate([np.cos(phase), np.sin(phase)], axis=-1)


def test_bug_frequency_shift():
    sigma = 0.2 + 0.8 * torch.rand(6)
    time_step = embed(sigma, shift=1).cpu().float().numpy()
    corner = time_step[-3:, HALF : HALF + 24]
    stored = embed_numpy(sigma.numpy())[-3:, HALF : HALF + 24]
    assert np.abs(corner.flatten() - stored.flatten()).max() < 2e-5


def test_rounding_no_frequency_shift():
    sigma = 0.2 + 0.8 * torch.rand(6)
    time_step = embed(sigma, shift=0).cpu().float().numpy()
    corner = time_step[-3:, HALF : HALF + 24]
    stored = embed_numpy(sigma.numpy())[-3:, HALF : HALF + 24]
    assert np.abs(corner.flatten() - stored.flatten()).max() < 2e-5
