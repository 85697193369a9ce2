"""A Triton embedding bag added several float16 rows to each other before they reached its float32 accumulator. Fixed by
widening each row as it is loaded: meta-pytorch/torchrec#3730."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def row(TABLE, INDEX, D: tl.constexpr, WIDEN: tl.constexpr):
    values = tl.load(TABLE + tl.load(INDEX) * D + tl.arange(0, D))
    if WIDEN:
        values = values.to(tl.float32)
    return values


@triton.jit
def bag_kernel(TABLE, INDEX, OUT, L: tl.constexpr, D: tl.constexpr, WIDEN: tl.constexpr):
    bag = tl.program_id(0)
    acc = tl.zeros((D,), tl.float32)
    for i in range(0, L, 4):
        at = INDEX + bag * L + i
        a, b = row(TABLE, at, D, WIDEN), row(TABLE, at + 1, D, WIDEN)
        c, d = row(TABLE, at + 2, D, WIDEN), row(TABLE, at + 3, D, WIDEN)
        acc += a + b + c + d
    tl.store(OUT + bag * D + tl.arange(0, D), acc)


def pooled(table, index, widen):
    out = torch.empty(len(index), table.shape[1], dtype=torch.float32)
    bag_kernel[(len(index),)](table, index, out, index.shape[1], table.shape[1], widen)
    return out


def inputs():
    torch.manual_seed(0)
    return torch.randn(200, 128).half(), torch.randint(200, (2, 96))


def test_bug_rows_added_in_half():
    table, index = inputs()
    expected = F.embedding_bag(index, table.float(), mode="sum")
    torch.testing.assert_close(pooled(table, index, False), expected, rtol=1e-4, atol=1e-4)


def test_rounding_rows_widened():
    table, index = inputs()
    expected = F.embedding_bag(index, table.float(), mode="sum")
    torch.testing.assert_close(pooled(table, index, True), expected, rtol=1e-8, atol=1e-8)
