"""A Triton reverse cumsum was the total minus the forward cumsum, which loses a small tail after a large head. Fixed
with a true reverse scan: fla-org/flash-linear-attention#1095."""

import torch
import triton
import triton.language as tl


@triton.jit
def suffix_kernel(X, Y, N: tl.constexpr, REVERSE: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(X + at)
    if REVERSE:  # noqa: SIM108
        y = tl.cumsum(x, 0, reverse=True)
    else:
        y = tl.sum(x, 0) - tl.cumsum(x, 0) + x
    tl.store(Y + at, y)


def both(reverse):
    torch.manual_seed(0)
    x = torch.rand(8, 64) * torch.logspace(3, -1, 64)
    y = torch.empty_like(x)
    suffix_kernel[(8,)](x, y, 64, reverse)
    return y, x.double().flip(1).cumsum(1).flip(1).float()


def test_bug_total_minus_prefix():
    got, want = both(False)
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-5)


def test_rounding_reverse_scan():
    got, want = both(True)
    torch.testing.assert_close(got, want, atol=1e-7, rtol=1e-7)
