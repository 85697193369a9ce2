"""A quaternion's twist angle came from the arc cosine of its scalar part, which is all but 1 for small rotations, so
the angles came out in coarse steps. The vector part still holds the digits.

https://github.com/NVIDIA/warp/issues/1631
"""

import torch
import torch.nn.functional as F


def by_acos(along, scalar):
    return 2 * torch.acos((scalar / torch.hypot(along, scalar)).clamp(max=1))


def by_atan2(along, scalar):
    return 2 * torch.atan2(along.abs(), scalar)


def recover(twist):
    axis = F.normalize(torch.randn(256, 3), dim=-1)
    angle = 0.002 + 0.05 * torch.rand(256)
    vector, scalar = axis * torch.sin(angle / 2)[:, None], torch.cos(angle / 2)
    return twist((vector * axis).sum(-1), scalar), angle


def test_bug_arc_cosine_near_one():
    actual, expected = recover(by_acos)
    assert (actual - expected).abs().max() < 1e-6


def test_rounding_arc_tangent():
    actual, expected = recover(by_atan2)
    assert (actual - expected).abs().max() < 1e-9
