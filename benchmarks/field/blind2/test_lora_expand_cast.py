"""A fused MoE LoRA kernel had a cast to bfloat16 hard-coded ahead of its dot product. With float16 tensors, as here,
that throws away three bits of each operand.

https://github.com/vllm-project/vllm/pull/38686
"""

import torch
import triton
import triton.language as tl


@triton.jit
def expand_kernel(h_ptr, b_ptr, out_ptr, OPERAND: tl.constexpr, M: tl.constexpr, R: tl.constexpr, N: tl.constexpr):
    token, rank, column = tl.arange(0, M), tl.arange(0, R), tl.arange(0, N)
    hidden = tl.load(h_ptr + token[:, None] * R + rank[None, :]).to(tl.float32)
    weight = tl.load(b_ptr + rank[:, None] * N + column[None, :]).to(tl.float32)
    delta = tl.dot(hidden.to(OPERAND).to(tl.float32), weight.to(OPERAND).to(tl.float32))
    tl.store(out_ptr + token[:, None] * N + column[None, :], delta.to(tl.float16))


def expand(operand):
    hidden, lora_b = torch.randn(32, 16).half(), (0.1 * torch.randn(16, 64)).half()
    out = torch.empty(32, 64, dtype=torch.float16)
    expand_kernel[(1,)](hidden, lora_b, out, OPERAND=operand, M=32, R=16, N=64)
    return out.float(), hidden.float() @ lora_b.float()


def test_bug_operands_cast_to_bfloat16():
    actual, expected = expand(tl.bfloat16)
    assert (actual - expected).norm() / expected.norm() < 1e-3


def test_rounding_operands_kept_in_float16():
    actual, expected = expand(tl.float16)
    assert (actual - expected).norm() / expected.norm() < 1e-4
