"""The self-test's Triton kernels. They are interpreted if TRITON_INTERPRET was set before this import."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tolbot.self_test.kernels import DTYPES, Family

_SIZE = 32


@triton.jit  # type: ignore[untyped-decorator]
def _softmax_kernel(x, out, COLUMNS: tl.constexpr, LOG2_E: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(x + at).to(tl.float32)
    weights = tl.exp2((row - tl.max(row, 0)) * LOG2_E)
    tl.store(out + at, weights / tl.sum(weights, 0))


@triton.jit  # type: ignore[untyped-decorator]
def _product_kernel(a, b, out, SIZE: tl.constexpr, TERMS: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, SIZE)[None, :]
    at = tl.arange(0, SIZE)[:, None] * SIZE + columns
    tl.store(out + at, tl.dot(tl.load(a + at, mask=columns < TERMS, other=0.0), tl.load(b + at)))


def _launch(kernel: Any, programs: int, constant: float, *inputs: Tensor) -> Tensor:
    out = torch.empty_like(inputs[0])
    kernel[(programs,)](*inputs, out, _SIZE, constant)
    return out


def triton_families(interpreted: bool) -> list[Family]:
    softmax, dot = partial(_launch, _softmax_kernel, 8), partial(_launch, _product_kernel, 1)
    families = [
        Family(
            "Triton softmax",
            [(8, _SIZE)],
            partial(softmax, 1.4426950408889634),
            partial(softmax, 1.4),
            lambda x: x.softmax(-1),
        ),
        Family("Triton dot", [(_SIZE, _SIZE)] * 2, partial(dot, _SIZE), partial(dot, _SIZE - 1), torch.mm),
    ]
    # The interpreter gets bfloat16 wrong.
    return [family._replace(backward=False, dtypes=DTYPES[:2] if interpreted else DTYPES) for family in families]
