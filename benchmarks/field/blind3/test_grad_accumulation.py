"""Accumulated micro-batches are averaged per batch and not per token.

https://github.com/huggingface/transformers/issues/24725
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

LENGTHS = [32, 32, 32, 31, 32, 32, 30, 32]


def train(model, x, y, micro, per_token=True):
    opt = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(3):
        opt.zero_grad()
        for xs, ys in zip(x.split(micro), y.split(micro), strict=True):
            total = F.cross_entropy(model(xs).flatten(0, 1), ys.flatten(), reduction="sum")
            count = (y >= 0).sum() if per_token else (ys >= 0).sum() * (len(x) // micro)
            (total / count).backward()
        opt.step()
    return model.state_dict()


def run_both(per_token):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 12))
    x, y = torch.randn(8, 32, 16), torch.randint(12, (8, 32))
    y[torch.arange(32) >= torch.tensor(LENGTHS)[:, None]] = -100
    return train(copy.deepcopy(model), x, y, 8), train(model, x, y, 2, per_token)


def test_bug_mean_of_micro_batch_means():
    before, after = run_both(per_token=False)
    drift = {name: torch.dist(before[name], after[name]).item() for name in before}
    assert max(drift.values()) < 1e-10, drift


def test_rounding_token_weighted_accumulation():
    before, after = run_both(per_token=True)
    drift = {name: torch.dist(before[name], after[name]).item() for name in before}
    assert max(drift.values()) < 1e-10, drift
