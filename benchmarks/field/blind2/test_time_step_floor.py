"""A Mamba mixer inherited a floor of 0.001 on its time steps from another model, although its own configuration sets
no floor. Only the smallest steps change.

https://github.com/huggingface/transformers/pull/48989
"""

import torch
import torch.nn.functional as F


def scan(x, dt, rate, floor):
    state, outputs = torch.zeros_like(x[0]), []
    for value, step in zip(x, dt.clamp(min=floor), strict=True):
        state = state * torch.exp(step * rate) + step * value
        outputs.append(state + value)
    return torch.stack(outputs)


def mix(floor):
    x, rate = torch.randn(48, 16), -1 - 3 * torch.rand(16)
    dt = F.softplus(torch.randn(48, 16) - 4.5)
    elapsed = (dt * rate).cumsum(0).T
    decay = (elapsed[:, :, None] - elapsed[:, None, :]).exp().tril()
    return scan(x, dt, rate, floor), torch.einsum("dts,sd->td", decay, dt * x) + x


def test_bug_inherited_floor():
    actual, expected = mix(floor=1e-3)
    assert torch.allclose(actual, expected, atol=1e-5)


def test_rounding_scan_against_closed_form():
    actual, expected = mix(floor=0.0)
    assert torch.allclose(actual, expected, rtol=0, atol=1e-8)
