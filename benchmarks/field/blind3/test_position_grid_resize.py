"""Position embeddings are resized by a padded scale factor, which moves the sampling grid.

https://github.com/huggingface/transformers/pull/35411
"""

import torch
import torch.nn.functional as F


def resize(grid, side, by_factor):
    if by_factor:
        out = F.interpolate(grid.float(), scale_factor=(side + 0.1) / grid.shape[-1], mode="bicubic")
    else:
        out = F.interpolate(grid.float(), size=(side, side), mode="bicubic")
    return out.to(grid.dtype)


def assert_mostly_close(tensor1, tensor2, rtol=5e-4, atol=1e-6, allowed=0.01):
    outside = torch.abs(tensor1 - tensor2) > atol + rtol * torch.abs(tensor2)
    count = int(outside.sum())
    assert count <= allowed * outside.numel(), f"{count} of {outside.numel()} elements are off"


def table():
    return (0.02 * torch.randn(1, 4, 7, 7)).bfloat16()


def test_bug_padded_scale_factor():
    grid = table()
    wanted = F.interpolate(grid.float(), size=(32, 32), mode="bicubic")
    assert_mostly_close(resize(grid, 32, by_factor=True).float(), wanted)


def test_rounding_explicit_size():
    grid = table()
    wanted = F.interpolate(grid.float(), size=(32, 32), mode="bicubic")
    assert_mostly_close(resize(grid, 32, by_factor=False).float(), wanted)
