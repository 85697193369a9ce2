"""Bilinear grid sampling worked out pixel coordinates and weights in float16, which keeps few bits of a coordinate's
fraction. Fixed by doing that arithmetic in float32: pytorch/executorch#19117, pytorch/pytorch#96429."""

import torch
import torch.nn.functional as F


def sample(image, grid, work):
    size = image.shape[-1]
    x, y = (((grid.to(work) + 1) * size - 1) / 2).unbind(-1)
    left, top = x.floor(), y.floor()
    out = 0
    for column, across in ((left, left + 1 - x), (left + 1, x - left)):
        for row, down in ((top, top + 1 - y), (top + 1, y - top)):
            out = out + image[:, row.long(), column.long()].to(work) * across * down
    return out.to(image.dtype)


def inputs():
    torch.manual_seed(0)
    image, grid = torch.rand(3, 32, 32).half(), (1.8 * torch.rand(12, 12, 2) - 0.9).half()
    return image, grid, F.grid_sample(image[None].float(), grid[None].float(), align_corners=False)[0]


def test_bug_coordinates_in_half():
    image, grid, expected = inputs()
    torch.testing.assert_close(sample(image, grid, image.dtype).float(), expected, rtol=2e-3, atol=2e-3)


def test_rounding_coordinates_in_float():
    image, grid, expected = inputs()
    torch.testing.assert_close(sample(image, grid, torch.float32).float(), expected, rtol=1e-4, atol=1e-4)
