"""A Triton causal convolution multiplied 16-bit inputs and taps before widening, so each product was rounded on its
way to the float32 accumulator. It shows most where the taps cancel.

https://github.com/vllm-project/vllm/issues/52887
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def conv_kernel(x_ptr, w_ptr, out_ptr, WIDEN: tl.constexpr, T: tl.constexpr, D: tl.constexpr, W: tl.constexpr):
    channel = tl.arange(0, D)
    tile = tl.arange(0, T)[:, None] * D + channel[None, :]
    acc = tl.zeros((T, D), tl.float32)
    for tap in tl.static_range(W):
        x = tl.load(x_ptr + tap * D + tile)
        w = tl.load(w_ptr + channel * W + tap)[None, :]
        if WIDEN:
            acc += x.to(tl.float32) * w.to(tl.float32)
        else:
            acc += x * w
    tl.store(out_ptr + tile, acc.to(tl.float16))


def convolve(widen):
    steps, channels, width = 64, 32, 4
    x = (3 + 0.1 * torch.randn(steps + width - 1, channels)).half()  # The first rows are the cached history.
    taps = torch.randn(channels, width)
    taps = (taps - taps.mean(1, keepdim=True)).half()
    out = torch.empty(steps, channels, dtype=torch.float16)
    conv_kernel[(1,)](x, taps, out, WIDEN=widen, T=steps, D=channels, W=width)
    return out.float(), F.conv1d(x.float().T, taps.float()[:, None], groups=channels).T


def test_bug_products_rounded_before_the_sum():
    actual, expected = convolve(widen=False)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=5e-4)


def test_rounding_products_in_float32():
    actual, expected = convolve(widen=True)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
