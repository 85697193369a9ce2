"""A diffusion timestep was cast to the model's 16-bit dtype before its sinusoidal embedding, which moves the phase of
the fast channels. Fixed by casting the embedding instead (bfloat16 in the threads, float16 here):
modelscope/DiffSynth-Studio#1025, Tencent-Hunyuan/UniRL#438."""

import math

import torch


def embed(timesteps, dim=64):
    rates = torch.exp(-math.log(10000) * torch.arange(dim // 2) / (dim // 2))
    angles = timesteps.float()[:, None] * rates
    return torch.cat([angles.cos(), angles.sin()], -1)


def inputs():
    torch.manual_seed(0)
    timesteps = 1000 * torch.rand(8)
    angles = torch.outer(timesteps.double(), 10000 ** (-torch.arange(32, dtype=torch.float64) / 32))
    return timesteps, torch.cat([angles.cos(), angles.sin()], -1).float()


def test_bug_timestep_cast_first():
    timesteps, expected = inputs()
    torch.testing.assert_close(embed(timesteps.half()).half().float(), expected, rtol=1e-2, atol=1e-2)


def test_rounding_embedding_cast_last():
    timesteps, expected = inputs()
    torch.testing.assert_close(embed(timesteps).half().float(), expected, rtol=1e-4, atol=1e-4)
