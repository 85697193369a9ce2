"""RGB to YUV and back used two matrices rounded separately to three decimals, which are not inverses, so the round trip
missed in blue and its test looked flaky: kornia/kornia#4044."""

import numpy as np
import torch

TO_YUV = [[0.299, 0.587, 0.114], [-0.147, -0.289, 0.436], [0.615, -0.515, -0.100]]
TO_RGB = [[1.0, 0.0, 1.14], [1.0, -0.396, -0.581], [1.0, 2.029, 0.0]]


def convert(image, matrix):
    return torch.einsum("oc,chw->ohw", torch.tensor(matrix, dtype=image.dtype), image)


def test_bug_tabulated_inverse():
    torch.manual_seed(0)
    image = torch.rand(3, 24, 24)
    torch.testing.assert_close(convert(convert(image, TO_YUV), TO_RGB), image, rtol=1e-4, atol=1e-3)


def test_rounding_computed_inverse():
    torch.manual_seed(0)
    image = torch.rand(3, 24, 24).half()
    inverse = np.linalg.inv(TO_YUV).tolist()
    torch.testing.assert_close(convert(convert(image, TO_YUV), inverse), image, rtol=1e-4, atol=1e-4)
