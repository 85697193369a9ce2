"""Axis-angle to rotation matrix divided by the angle plus 1e-6, so the axis was a little short and the matrix not quite
a rotation, in any dtype: kornia/kornia#3947, kornia/kornia#3989."""

import torch


def skew(v):
    x, y, z = v.unbind(-1)
    zero = torch.zeros_like(x)
    return torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).view(-1, 3, 3)


def rotation(vector, eps):
    angle = vector.norm(dim=-1, keepdim=True)
    axis = vector / (angle + eps)
    cos, sin = angle.cos()[..., None], angle.sin()[..., None]
    return cos * torch.eye(3) + sin * skew(axis) + (1 - cos) * axis[:, :, None] * axis[:, None, :]


def inputs():
    torch.manual_seed(0)
    vector = torch.randn(64, 3)
    return vector, torch.linalg.matrix_exp(skew(vector.double())).float()


def test_bug_epsilon_shortens_axis():
    vector, expected = inputs()
    torch.testing.assert_close(rotation(vector, 1e-6), expected, rtol=0, atol=1e-6)


def test_rounding_unit_axis():
    vector, expected = inputs()
    torch.testing.assert_close(rotation(vector, 0.0), expected, rtol=0, atol=1e-7)
