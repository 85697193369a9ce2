"""Folding a batch norm into a convolution uses a token epsilon and not the layer's own.

https://github.com/analogdevicesinc/ai8x-training/pull/108
"""

import copy

import torch
from torch import nn


def make_block():
    block = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)).eval()
    block[1].running_mean.normal_(0, 0.2)
    block[1].running_var.uniform_(0.8, 2.0)
    nn.init.uniform_(block[1].weight, 0.5, 1.5)
    return block


def fold(block, eps):
    conv, bn = copy.deepcopy(block[0]), block[1]
    gain = bn.weight / (bn.running_var + eps).sqrt()
    conv.weight.mul_(gain[:, None, None, None])
    conv.bias.copy_((conv.bias - bn.running_mean) * gain + bn.bias)
    return conv


def sqnr(signal, other):
    return 20 * torch.log10(torch.norm(signal) / torch.norm(signal - other))


@torch.no_grad()
def test_bug_token_epsilon():
    block, x = make_block(), torch.randn(2, 4, 12, 12)
    quality = sqnr(block(x), fold(block, 1e-20)(x))
    assert quality >= 150, f"{quality:.1f} dB"


@torch.no_grad()
def test_rounding_layer_epsilon():
    block, x = make_block(), torch.randn(2, 4, 12, 12)
    quality = sqnr(block(x), fold(block, block[1].eps)(x))
    assert quality >= 150, f"{quality:.1f} dB"
