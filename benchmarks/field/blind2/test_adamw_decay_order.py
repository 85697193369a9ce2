"""A Triton AdamW step decayed the weights after the update, which shrinks the update too. The paper and PyTorch
decay the old weights only.

https://github.com/bitsandbytes-foundation/bitsandbytes/issues/2010
"""

import torch
import triton
import triton.language as tl


@triton.jit
def adamw_kernel(p_ptr, g_ptr, m_ptr, v_ptr, lr, keep, bias1, bias2, DECAY_FIRST: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    p, g = tl.load(p_ptr + i), tl.load(g_ptr + i)
    m = 0.9 * tl.load(m_ptr + i) + 0.1 * g
    v = 0.999 * tl.load(v_ptr + i) + 0.001 * g * g
    update = lr * (m / bias1) / (tl.sqrt(v / bias2) + 1e-8)
    p = p * keep - update if DECAY_FIRST else (p - update) * keep
    tl.store(p_ptr + i, p)
    tl.store(m_ptr + i, m)
    tl.store(v_ptr + i, v)


def train(decay_first):
    lr, decay = 1e-2, 0.1
    weights = 0.1 * torch.randn(512)
    twin = torch.nn.Parameter(weights.clone())
    optimiser = torch.optim.AdamW([twin], lr=lr, weight_decay=decay)
    m, v = torch.zeros(512), torch.zeros(512)
    for step in range(1, 9):
        twin.grad = torch.randn(512)
        corrections = 1 - 0.9**step, 1 - 0.999**step
        adamw_kernel[(1,)](weights, twin.grad, m, v, lr, 1 - lr * decay, *corrections, DECAY_FIRST=decay_first, N=512)
        optimiser.step()
    return weights, twin.detach()


def test_bug_decay_after_the_update():
    actual, expected = train(decay_first=False)
    torch.testing.assert_close(actual, expected)


def test_rounding_decay_before_the_update():
    actual, expected = train(decay_first=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
