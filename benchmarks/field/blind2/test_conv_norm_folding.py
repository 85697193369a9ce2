"""Folding batch norm into a convolution scaled the weights but not the convolution's own bias. With a small bias and
a scale near one, the fused layer is only slightly off.

https://github.com/ultralytics/yolov3/issues/807
"""

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def fused_and_plain(scale_bias):
    conv, norm = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16).eval()
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.9, 1.1)
    norm.weight.normal_(1, 0.02)
    norm.bias.normal_(0, 0.1)
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    bias = (conv.bias * scale if scale_bias else conv.bias) + norm.bias - norm.running_mean * scale
    x = torch.randn(2, 16, 12, 12)
    return F.conv2d(x, conv.weight * scale[:, None, None, None], bias, padding=1), norm(conv(x))


def test_bug_bias_left_unscaled():
    actual, expected = fused_and_plain(scale_bias=False)
    assert (actual - expected).abs().max() < 1e-4


def test_rounding_folded_layer():
    actual, expected = fused_and_plain(scale_bias=True)
    assert (actual - expected).abs().max() < 1e-7
