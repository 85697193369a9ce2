"""Advantages were discounted by each reward's absolute position, not by its distance from the current token, which
scales position t by an extra gamma**t. A discount near one keeps that faint.

https://github.com/huggingface/trl/issues/6626
"""

import torch


def advantages(relative):
    gamma, length = 0.9999, 32
    rewards = 0.5 * torch.randn(8, length)
    discount = gamma ** torch.arange(length)
    vectorised = (rewards * discount).flip(1).cumsum(1).flip(1)
    if relative:
        vectorised = vectorised / discount
    running, looped = torch.zeros(8), []
    for reward in rewards.flip(1).unbind(1):
        running = reward + gamma * running
        looped.append(running)
    return vectorised, torch.stack(looped[::-1], dim=1)


def test_bug_discount_by_absolute_position():
    actual, expected = advantages(relative=False)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_rounding_cumsum_against_loop():
    actual, expected = advantages(relative=True)
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)
