"""When a chunk is shorter than a causal convolution's history, part of the initial state survives into the final
state. The Triton backward left out the gradient that flows along that path.

https://github.com/fla-org/flash-linear-attention/pull/1141
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def state_grad_kernel(
    dy_ptr, dfinal_ptr, w_ptr, out_ptr, CARRY: tl.constexpr, T: tl.constexpr, W: tl.constexpr, D: tl.constexpr
):
    channel = tl.arange(0, D)
    for slot in tl.static_range(W - 1):
        acc = tl.zeros((D,), tl.float32)
        for t in tl.static_range(T):
            if t <= slot:
                dy = tl.load(dy_ptr + channel * T + t).to(tl.float32)
                acc += dy * tl.load(w_ptr + channel * W + slot - t).to(tl.float32)
        if CARRY and slot >= T:
            acc += tl.load(dfinal_ptr + channel * (W - 1) + slot - T).to(tl.float32)
        tl.store(out_ptr + channel * (W - 1) + slot, acc.to(tl.float16))


def state_gradients(carry):
    channels, steps, width = 128, 2, 4
    taps, dy = (0.5 * torch.randn(channels, width)).half(), torch.randn(channels, steps).half()
    dfinal = (0.01 * torch.randn(channels, width - 1)).half()
    grad = torch.empty_like(dfinal)
    state_grad_kernel[(1,)](dy, dfinal, taps, grad, CARRY=carry, T=steps, W=width, D=channels)

    state = torch.randn(channels, width - 1, requires_grad=True)
    stream = torch.cat([state, torch.randn(channels, steps)], dim=1)
    y = F.conv1d(stream, taps.float()[:, None], groups=channels)
    torch.autograd.backward([y, stream[:, steps:]], [dy.float(), dfinal.float()])
    return grad.float(), state.grad


def test_bug_final_state_gradient_lost():
    actual, expected = state_gradients(carry=False)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)


def test_rounding_state_gradient():
    actual, expected = state_gradients(carry=True)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
