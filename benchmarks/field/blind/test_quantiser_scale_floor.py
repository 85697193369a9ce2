"""A quantiser clamped its scales at finfo.eps, which is 2**-7 in bfloat16, so groups of small weights got too coarse a
step. Fixed by clamping at the smallest normal number: pytorch/ao#4534."""

import torch


def scales(weight, floor):
    groups = weight.view(len(weight), -1, 32)
    return ((groups.amax(-1) - groups.amin(-1)) / 15).clamp(min=floor)


def inputs():
    torch.manual_seed(0)
    weight = (0.035 * torch.randn(16, 128)).bfloat16()
    low, high = weight.float().view(16, -1, 32).aminmax(dim=-1)
    return weight, (high - low) / 15


def test_bug_floor_at_eps():
    weight, expected = inputs()
    actual = scales(weight, torch.finfo(weight.dtype).eps)
    torch.testing.assert_close(actual.float(), expected, rtol=1.6e-2, atol=1e-5)


def test_rounding_floor_at_smallest_normal():
    weight, expected = inputs()
    actual = scales(weight, torch.finfo(weight.dtype).smallest_normal)
    torch.testing.assert_close(actual.float(), expected, rtol=1e-3, atol=1e-5)
