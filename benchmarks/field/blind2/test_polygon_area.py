"""The shoelace formula ran on absolute coordinates, so the areas of small polygons far from the origin drowned in the
rounding of large products. Part of the fix was to move each polygon near the origin first.

https://github.com/felt/tippecanoe/pull/19
"""

import torch


def shoelace(points):
    x, y = points.unbind(-1)
    return 0.5 * (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1)


def areas(recentre):
    turn = (torch.arange(8) + 0.5 * torch.rand(64, 8)) * (torch.pi / 4)
    outline = (4 + 2 * torch.rand(64, 8, 1)) * torch.stack([turn.cos(), turn.sin()], dim=-1)
    points = outline + 500 + 500 * torch.rand(64, 1, 2)
    return shoelace(points - points[:, :1] if recentre else points), shoelace(points.double())


def test_bug_absolute_coordinates():
    actual, expected = areas(recentre=False)
    assert ((actual - expected) / expected).abs().max() < 1e-4


def test_rounding_local_coordinates():
    actual, expected = areas(recentre=True)
    assert ((actual - expected) / expected).abs().max() < 2e-8
