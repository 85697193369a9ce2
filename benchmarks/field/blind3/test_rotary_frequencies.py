"""Rotary inverse frequencies pass through the model dtype before the phase is formed.

https://github.com/sgl-project/sglang-jax/issues/1472
"""

import pickle

import torch

SEQ, DIM = 192, 32


def rotate(x, cast_rates):
    rates = 10000.0 ** (-torch.arange(0, DIM, 2).float() / DIM)
    if cast_rates:
        rates = rates.to(x.dtype)
    phase = torch.arange(SEQ).float()[:, None] * rates
    cos, sin = phase.cos().to(x.dtype), phase.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_complex(x):
    phase = torch.outer(torch.arange(SEQ).double(), 10000.0 ** (-torch.arange(0, DIM, 2).double() / DIM))
    z = torch.complex(*x.double().chunk(2, -1)) * torch.polar(torch.ones_like(phase), phase)
    return torch.cat([z.real, z.imag], -1)


def serve(x, cast_rates):
    return pickle.dumps({"status": "ok", "payload": rotate(x, cast_rates)})


def test_bug_frequencies_in_half():
    x = torch.randn(2, SEQ, DIM).half()
    reply = pickle.loads(serve(x, cast_rates=True))
    assert ((rotate_complex(x) - reply["payload"]).abs() < 2e-4).all()


def test_rounding_frequencies_in_float():
    x = torch.randn(2, SEQ, DIM).half()
    reply = pickle.loads(serve(x, cast_rates=False))
    assert ((rotate_complex(x) - reply["payload"]).abs() < 2e-4).all()
