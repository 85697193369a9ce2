"""A box was turned into a mask with a pixel grid in the box's own dtype. Past 2048, float16 merges neighbouring
positions, so the mask took in an extra line of pixels; here it is used to average an image inside each box.

https://github.com/kornia/kornia/pull/4336
"""

import torch


def box_means(grid_dtype):
    image = torch.rand(4, 4096)
    left, right = torch.randint(0, 1000, (16,)).half(), torch.randint(2100, 4000, (16,)).half()
    columns = torch.arange(4096).to(grid_dtype)
    mask = ((columns >= left[:, None]) & (columns <= right[:, None])).float()
    pooled = mask @ image.T / mask.sum(1, keepdim=True)
    crops = [image[:, int(start) : int(stop) + 1].mean(1) for start, stop in zip(left, right, strict=True)]
    return pooled, torch.stack(crops)


def test_bug_grid_in_float16():
    actual, expected = box_means(torch.float16)
    torch.testing.assert_close(actual, expected)


def test_rounding_grid_in_float32():
    actual, expected = box_means(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=5e-8, atol=0)
