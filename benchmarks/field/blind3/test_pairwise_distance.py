"""Distances from the expanded square cancel when the points sit far from the origin.

https://github.com/pytorch/pytorch/issues/42479
"""

import numpy as np
import torch


def distances(a, b, expand):
    if expand:
        squared = a.square().sum(-1)[:, None] + b.square().sum(-1) - 2 * a @ b.T
    else:
        squared = (a[:, None] - b).square().sum(-1)
    return squared.clamp_min(0).sqrt()


def search(expand):
    queries, index = torch.randn(40, 16) + 12, torch.randn(30, 16) + 12
    pages = [distances(batch, index, expand).numpy() for batch in queries.split(16)]
    return np.concatenate(pages), torch.cdist(queries.double(), index.double()).numpy()


def test_bug_expanded_square():
    paged, whole = search(expand=True)
    assert np.percentile(np.abs(paged / whole - 1), 99) < 1e-8


def test_rounding_direct_difference():
    paged, whole = search(expand=False)
    assert np.percentile(np.abs(paged / whole - 1), 99) < 1e-8
