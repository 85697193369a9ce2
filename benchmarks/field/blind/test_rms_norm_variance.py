"""An RMSNorm divided by the root of torch.var in place of the mean square; on wide, centred inputs the two are close:
huggingface/pytorch-image-models#2380."""

import torch
import torch.nn.functional as F


def norm_by_variance(x, weight):
    return x * torch.rsqrt(x.var(-1, keepdim=True) + 1e-6) * weight


def norm_by_mean_square(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def inputs(dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(16, 768).to(dtype), (1 + 0.1 * torch.randn(768)).to(dtype)
    return x, weight, F.rms_norm(x.float(), (768,), weight.float(), 1e-6).to(dtype)


def test_bug_variance_for_mean_square():
    x, weight, expected = inputs(torch.float16)
    torch.testing.assert_close(norm_by_variance(x, weight), expected, rtol=2e-3, atol=1e-3)


def test_rounding_mean_square():
    x, weight, expected = inputs(torch.float16)
    torch.testing.assert_close(norm_by_mean_square(x, weight), expected, rtol=5e-4, atol=1e-5)
