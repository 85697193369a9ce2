"""A Triton group norm bounded its padded channel lanes by the tensor's channel count and not by the group's, so each
group's statistics took in a channel of the next. Only the loads are at fault here; the thread's racing stores are left
out: flagos-ai/FlagGems#4984, flagos-ai/FlagGems#4985."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def norm_kernel(X, Y, channels, size, L: tl.constexpr, BLOCK: tl.constexpr, BY_GROUP: tl.constexpr):
    lane = tl.arange(0, BLOCK)[:, None]
    channel = tl.program_id(0) * size + lane
    at = channel * L + tl.arange(0, L)[None, :]
    live = lane < size if BY_GROUP else channel < channels
    x = tl.load(X + at, mask=live, other=0.0)
    centred = tl.where(live, x - tl.sum(x) / (size * L), 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred) / (size * L) + 1e-5)
    tl.store(Y + at, y, mask=lane < size)


def group_norm(x, groups, by_group):
    _, channels, length = x.shape
    y, size = torch.empty_like(x), channels // groups
    norm_kernel[(groups,)](x, y, channels, size, length, triton.next_power_of_2(size), by_group)
    return y


def test_bug_next_group_leaks_in():
    torch.manual_seed(0)
    x = torch.randn(1, 124, 32)
    torch.testing.assert_close(group_norm(x, 4, False), F.group_norm(x, 4), rtol=1e-3, atol=1e-3)


def test_rounding_lanes_masked():
    torch.manual_seed(0)
    x = torch.randn(1, 124, 32)
    assert torch.allclose(group_norm(x, 4, True), F.group_norm(x, 4), rtol=1e-7, atol=1e-8)
