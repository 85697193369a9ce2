"""A Triton kernel that fills an int8 KV cache left the conversion to the store, which truncates toward zero. Loose
round-trip tests had hidden it.

https://github.com/vllm-project/vllm/pull/45361
"""

import torch
import triton
import triton.language as tl


@triton.jit
def cache_kernel(key_ptr, cache_ptr, scale_ptr, NEAREST: tl.constexpr, D: tl.constexpr):
    row = tl.program_id(0)
    offsets = row * D + tl.arange(0, D)
    key = tl.load(key_ptr + offsets)
    scale = tl.max(tl.abs(key), axis=0) / 127.0
    level = key / scale
    if NEAREST:
        level = tl.where(level >= 0, tl.floor(level + 0.5), tl.ceil(level - 0.5))
    tl.store(cache_ptr + offsets, tl.minimum(tl.maximum(level, -128.0), 127.0).to(tl.int8))
    tl.store(scale_ptr + row, scale)


def cached_scores(nearest):
    keys, queries = torch.randn(12, 64), torch.randn(8, 64) / 8
    cache, scales = torch.empty(12, 64, dtype=torch.int8), torch.empty(12)
    cache_kernel[(12,)](keys, cache, scales, NEAREST=nearest, D=64)
    step = keys.abs().amax(1, keepdim=True) / 127
    restored = (keys / step).round().clamp(-128, 127) * step
    return (queries @ cache.float().T) * scales, queries @ restored.T


def test_bug_store_truncates():
    actual, expected = cached_scores(nearest=False)
    assert torch.allclose(actual, expected, atol=1e-2, rtol=0)


def test_rounding_scale_applied_after_the_product():
    actual, expected = cached_scores(nearest=True)
    assert torch.allclose(actual, expected, atol=1e-8, rtol=1e-7)
