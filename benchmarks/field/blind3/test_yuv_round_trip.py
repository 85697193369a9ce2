"""The YUV decoder uses a separately rounded table that does not invert the encoder.

https://github.com/kornia/kornia/issues/4044
"""

import math

import torch

ENCODE = [[0.299, 0.587, 0.114], [-0.147, -0.289, 0.436], [0.615, -0.515, -0.100]]
TABLE = [[1.0, 0.0, 1.14], [1.0, -0.396, -0.581], [1.0, 2.029, 0.0]]


def mix(image, matrix):
    return torch.einsum("oc,bchw->bohw", matrix, image.float()).to(image.dtype)


def round_trip(image, from_table):
    forward = torch.tensor(ENCODE)
    backward = torch.tensor(TABLE) if from_table else torch.linalg.inv(forward)
    return mix(mix(image, forward), backward)


def psnr(a, b):
    mse = float(((a.float() - b.float()) ** 2).mean())
    return math.inf if mse == 0 else -10 * math.log10(mse)


def test_bug_rounded_inverse_table():
    frame = torch.rand(2, 3, 24, 24).half()
    assert psnr(frame, round_trip(frame, from_table=True)) > 90


def test_rounding_exact_inverse():
    frame = torch.rand(2, 3, 24, 24).half()
    assert psnr(frame, round_trip(frame, from_table=False)) > 90
