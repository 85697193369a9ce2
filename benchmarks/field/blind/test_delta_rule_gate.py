"""A gated delta rule decode kernel passed sigmoid(b) through the 16-bit input dtype before it updated a float32 state,
so every step added an error to the state. Fixed by keeping the gate in float32 (bfloat16 in the threads, float16 here):
vllm-project/vllm#53877, sgl-project/sglang#38975."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def decode_kernel(K, V, B, G, STATE, T: tl.constexpr, D: tl.constexpr, NARROW: tl.constexpr):
    d = tl.arange(0, D)
    state = tl.zeros((D, D), tl.float32)
    for t in range(T):
        k = tl.load(K + t * D + d).to(tl.float32)
        v = tl.load(V + t * D + d).to(tl.float32)
        beta = tl.sigmoid(tl.load(B + t).to(tl.float32))
        if NARROW:
            beta = beta.to(B.dtype.element_ty).to(tl.float32)
        state *= tl.exp(tl.load(G + t))
        update = beta * (v - tl.sum(state * k[None, :], 1))
        state += update[:, None] * k[None, :]
    tl.store(STATE + d[:, None] * D + d[None, :], state)


def decode(k, v, b, g, narrow):
    steps, dim = k.shape
    state = torch.empty(dim, dim, dtype=torch.float32)
    decode_kernel[(1,)](k, v, b, g, state, steps, dim, narrow)
    return state


def reference(k, v, b, g):
    state = torch.zeros(k.shape[1], k.shape[1])
    for key, value, beta, decay in zip(k.float(), v.float(), b.float().sigmoid(), g.exp(), strict=True):
        state = decay * state
        state = state + beta * torch.outer(value - state @ key, key)
    return state


def inputs():
    torch.manual_seed(0)
    k = F.normalize(torch.randn(24, 16), dim=-1)
    return k.half(), torch.randn(24, 16).half(), torch.randn(24).half(), -0.05 * torch.rand(24)


def test_bug_gate_through_half():
    args = inputs()
    torch.testing.assert_close(decode(*args, True), reference(*args), rtol=1e-4, atol=1e-5)


def test_rounding_gate_in_float():
    args = inputs()
    torch.testing.assert_close(decode(*args, False), reference(*args), rtol=1e-7, atol=1e-8)
