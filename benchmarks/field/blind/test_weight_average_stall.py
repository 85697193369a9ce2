"""The moving average of a 16-bit model's weights was kept in 16 bits too, where nearly every update rounds away, so it
stopped following the model. Fixed with a float32 average: d8ahazard/sd_dreambooth_extension#1417."""

import torch

DECAY = 0.999


def average(history, dtype):
    shadow = history[0].to(dtype, copy=True)
    for weights in history[1:]:
        shadow.sub_((1 - DECAY) * (shadow - weights))
    return shadow.float()


def reference(history):
    share = DECAY ** torch.arange(len(history) - 1, -1, -1, dtype=torch.float64)
    share[1:] *= 1 - DECAY
    return (share @ history.double()).float()


def inputs():
    torch.manual_seed(0)
    return (0.1 * torch.randn(128) + 1e-3 * torch.randn(200, 128).cumsum(0)).bfloat16()


def test_bug_average_in_bfloat16():
    history = inputs()
    torch.testing.assert_close(average(history, history.dtype), reference(history), rtol=1e-2, atol=1e-3)


def test_rounding_average_in_float():
    history = inputs()
    torch.testing.assert_close(average(history, torch.float32), reference(history), rtol=1e-7, atol=1e-8)
