"""Kernels as they are on a GPU: real `JITFunction`s, and no interpreter. PyTorch stands in for the launch itself."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.libdevice import tanh
from triton.runtime.jit import JITFunction

from tolbot.devices.tf32 import truncate
from tolbot.shadow.direct import diagnose

N = tl.constexpr(32)


@triton.jit
def squashed(x):
    return tanh(x / x.abs().max())


@triton.jit
def product(A, B, C, depth, scale, PRECISION: tl.constexpr):
    offsets = tl.arange(0, N)
    total = tl.zeros([N, N], tl.float32)
    for start in range(0, depth, N):
        inner = start.to(tl.int64) + offsets
        a = tl.load(
            A + offsets[:, None] * depth + inner[None, :], mask=offsets[:, None] < N and inner[None, :] < depth, other=0
        )
        b = tl.load(B + inner[:, None] * N + offsets[None, :], mask=not (inner[:, None] >= depth), other=0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(C + offsets[:, None] * N + offsets[None, :], squashed(total) * scale.to(tl.float32))


def formula(a, b, scale):
    total = a @ b
    return (total / total.abs().max()).tanh() * scale


def in_two_parts(x):
    high = x.bfloat16().float()
    return high + (x - high).bfloat16().float()


def verdict_on(monkeypatch, dtype, precision, scale=0.3, device_factor=1.0):
    def launch(kernel, a, b, c, depth, scale, precision, **_):
        narrow = {"tf32": truncate, "bf16x3": in_two_parts}.get(precision, torch.Tensor.float)
        c.copy_(formula(narrow(a), narrow(b), scale) * device_factor)

    def case():
        a, b, c = torch.randn(32, 80).to(dtype), torch.randn(80, 32).to(dtype), torch.empty(32, 32, dtype=dtype)
        product[(1,)](a, b, c, 80, scale, precision)
        torch.testing.assert_close(c.double(), formula(a.double(), b.double(), 0.3), atol=1e-9, rtol=0)

    monkeypatch.setattr(JITFunction, "run", launch)
    torch.manual_seed(0)
    (verdict,) = diagnose(case)
    assert "cannot be run in float64" not in verdict.explanation
    return verdict


@pytest.mark.parametrize(
    ("dtype", "precision", "name"),
    [
        (torch.bfloat16, "ieee", "bfloat16"),
        (torch.float32, "ieee", "float32"),
        (torch.float32, "tf32", "TF32"),
        (torch.float32, "bf16x3", "float32"),
    ],
)
def test_a_right_kernel_is_rounding_of_its_own_precision(monkeypatch, dtype, precision, name):
    verdict = verdict_on(monkeypatch, dtype, precision)
    assert (verdict.cause, verdict.reason, verdict.precision) == ("rounding", None, name), verdict.explanation


def test_a_fault_under_bfloat16_rounding_is_logic(monkeypatch):
    assert verdict_on(monkeypatch, torch.bfloat16, "ieee", scale=0.3005).cause == "logic"


def test_an_inaccurate_device_is_excess(monkeypatch):
    assert verdict_on(monkeypatch, torch.float32, "ieee", device_factor=1.0001).cause == "excess"


def test_the_process_still_compiles_the_same_code(monkeypatch, tmp_path):
    def ptx(cache):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / cache))
        types = {"A": "*fp16", "B": "*fp16", "C": "*fp16", "depth": "i32", "scale": "fp32", "PRECISION": "constexpr"}
        return triton.compile(ASTSource(product, types, {"PRECISION": "ieee"}), GPUTarget("cuda", 80, 32)).asm["ptx"]

    before = ptx("before")
    verdict_on(monkeypatch, torch.float16, "ieee")
    assert ptx("after") == before
