"""The angle of a small rotation is recovered with acos of a number close to one.

https://github.com/dimforge/nalgebra/issues/543
"""

import unittest

import torch
import torch.nn.functional as F


def from_axis_angle(axis, angle):
    half = angle[:, None] / 2
    return torch.cat([half.cos(), half.sin() * F.normalize(axis, dim=-1)], -1)


def angle_of(q, use_acos):
    if use_acos:
        return 2 * q[:, 0].clamp(-1, 1).acos()
    return 2 * torch.atan2(q[:, 1:].norm(dim=-1), q[:, 0])


class QuaternionTest(unittest.TestCase):
    def recover(self, use_acos):
        heading = 0.05 + 0.25 * torch.rand(200)
        return heading, angle_of(from_axis_angle(torch.randn(200, 3), heading), use_acos)

    def test_bug_acos_of_scalar_part(self):
        start, end = self.recover(use_acos=True)
        elapsed = end - start
        self.assertLess(max(elapsed.max().item(), -elapsed.min().item()), 2e-9)

    def test_rounding_atan2_of_both_parts(self):
        start, end = self.recover(use_acos=False)
        elapsed = end - start
        self.assertLess(max(elapsed.max().item(), -elapsed.min().item()), 2e-9)
