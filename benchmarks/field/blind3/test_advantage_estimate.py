"""The advantage scan starts its carry from the bootstrap value, counting that value twice.

https://github.com/simonsays1980/rl-triton/pull/4
"""

import numpy as np
import torch

GAMMA, LAM, STEPS = 0.99, 0.95, 48


def advantages(rewards, values, seed_carry):
    carry = values[-1] if seed_carry else torch.zeros(())
    out = torch.empty_like(rewards)
    for t in reversed(range(STEPS)):
        carry = rewards[t] + GAMMA * values[t + 1] - values[t] + GAMMA * LAM * carry
        out[t] = carry
    return out


def advantages_numpy(rewards, values):
    rewards, values = np.array(rewards), np.array(values)
    deltas = rewards + GAMMA * values[1:] - values[:-1]
    return [float(deltas[t:] @ (GAMMA * LAM) ** np.arange(STEPS - t)) for t in range(STEPS)]


def worst_gap(seed_carry):
    rewards, values = torch.randn(STEPS), 0.1 + torch.rand(STEPS + 1)
    xs = advantages_numpy(rewards.tolist(), values.tolist())
    ys = advantages(rewards, values, seed_carry).tolist()
    return max(abs(x - y) for x, y in zip(xs, ys, strict=True))


def test_bug_bootstrap_counted_twice():
    assert worst_gap(seed_carry=True) <= 1e-8


def test_rounding_carry_starts_at_zero():
    assert worst_gap(seed_carry=False) <= 1e-8
