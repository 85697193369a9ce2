"""A state-space decode step computed in float32 but wrote its recurrent state back in the model's dtype on every
token, so decoding drifted away from the prefill path.

https://github.com/ml-explore/mlx-lm/pull/988
"""

import torch


def decode(state_dtype):
    steps, channels, size = 384, 16, 8
    x = (1 + 0.3 * torch.randn(steps, channels)).bfloat16()
    b, c = torch.rand(steps, size).bfloat16(), torch.rand(steps, size).bfloat16()
    dt, rate = 0.005, -0.2 - torch.rand(channels, 1)
    state = torch.zeros(channels, size, dtype=state_dtype)
    outputs = []
    for t in range(steps):
        fresh = state.float() * torch.exp(dt * rate) + dt * x[t].float()[:, None] * b[t].float()
        outputs.append((fresh @ c[t].float()).bfloat16())
        state.copy_(fresh)

    lag = torch.arange(steps)[:, None] - torch.arange(steps)
    mixing = (torch.exp(dt * rate[:, :, None] * lag) * (c.float() @ b.float().T)).tril()
    return torch.stack(outputs).float(), dt * torch.einsum("dts,sd->td", mixing, x.float())


def test_bug_state_stored_in_bfloat16():
    actual, expected = decode(torch.bfloat16)
    torch.testing.assert_close(actual, expected, rtol=8e-3, atol=1e-3)


def test_rounding_state_stored_in_float32():
    actual, expected = decode(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
