"""Review of a Triton soft cross entropy found that its backward assumed targets that sum to one, while its forward
did not. Here the teacher's smallest probabilities are dropped, so the sum falls just short.

https://github.com/NVIDIA-NeMo/Automodel/pull/2428
"""

import torch
import triton
import triton.language as tl


@triton.jit
def gradient_kernel(x_ptr, p_ptr, dx_ptr, n, USE_MASS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * n + column, column < n
    x = tl.load(x_ptr + offsets, mask=inside, other=float("-inf"))
    p = tl.load(p_ptr + offsets, mask=inside, other=0.0)
    top = tl.max(x, axis=0)
    probs = tl.exp(x - (top + tl.log(tl.sum(tl.exp(x - top), axis=0))))
    if USE_MASS:
        probs *= tl.sum(p, axis=0)
    tl.store(dx_ptr + offsets, probs - p, mask=inside)


def logit_gradients(use_mass):
    logits = (2 * torch.randn(8, 200)).requires_grad_()
    teacher = (3 * torch.randn(8, 200)).softmax(-1)
    teacher = teacher * (teacher > 2e-5)
    grad = torch.empty(8, 200)
    gradient_kernel[(8,)](logits.detach(), teacher, grad, 200, USE_MASS=use_mass, BLOCK=256)
    (-teacher * logits.log_softmax(-1)).sum().backward()
    return grad, logits.grad


def test_bug_target_mass_dropped():
    actual, expected = logit_gradients(use_mass=False)
    assert (actual - expected).abs().max() < 1e-5


def test_rounding_gradient_with_target_mass():
    actual, expected = logit_gradients(use_mass=True)
    assert (actual - expected).abs().max() < 2e-9
