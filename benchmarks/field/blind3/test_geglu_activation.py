"""A gated MLP kernel evaluates the erf GELU for a model defined with the tanh form.

https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4661
"""

import unittest

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def geglu_kernel(G, U, Y, ERF: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(G + at).to(tl.float32)
    if ERF:
        cdf = 0.5 + 0.5 * tl.erf(g * 0.7071067811865476)
    else:
        cdf = tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    tl.store(Y + at, (g * cdf * tl.load(U + at).to(tl.float32)).to(tl.float16))


class GegluTest(unittest.TestCase):
    def outputs(self, erf):
        gate, up = (0.7 * torch.randn(8, 256) - 1.5).half(), torch.randn(8, 256).half()
        fused = torch.empty_like(gate)
        geglu_kernel[(8,)](gate, up, fused, erf, 256)
        return fused, F.gelu(gate, approximate="tanh") * up

    def test_bug_erf_form(self):
        y1, y2 = self.outputs(erf=True)
        self.assertLessEqual(F.l1_loss(y1.float(), y2.float()).item(), 1e-6)

    def test_rounding_tanh_form(self):
        y1, y2 = self.outputs(erf=False)
        self.assertLessEqual(F.l1_loss(y1.float(), y2.float()).item(), 1e-6)
