"""For `--device npu --mode tf32`. A test's name gives its cause."""

import torch
import torch_npu
from torch.nn import functional as F
from torch.testing import assert_close


def test_rounding__mm():
    a, b = torch.randn(32, 128), torch.randn(128, 32)
    assert_close(a.npu().mm(b.npu()).cpu(), a.mm(b))


def test_rounding__convolution_gradient():
    x, w = torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3, requires_grad=True)
    (actual,) = torch.autograd.grad(F.conv2d(x.npu(), w.npu()).square().sum(), w)
    (expected,) = torch.autograd.grad(F.conv2d(x, w).square().sum(), w)
    assert_close(actual, expected)


def test_rounding__bfloat16_on_the_device():
    a, b = torch.randn(32, 128, device="npu"), torch.randn(128, 32, device="npu")
    assert torch.allclose((a.bfloat16() @ b.bfloat16()).float(), a.mm(b), atol=1e-4)


def test_logic__wrong_factor():
    a, b = torch.randn(32, 128), torch.randn(128, 32)
    assert_close((a.npu().mm(b.npu()) * 1.02).cpu(), a.mm(b))


def test_rounding__matmul():
    a, b = torch.randn(32, 128), torch.randn(128, 32)
    assert_close((a.npu() @ b.npu()).cpu(), a @ b)


def test_rounding__linear_without_bias():
    x, w = torch.randn(2, 16, 128), torch.randn(32, 128)
    assert_close(F.linear(x.npu(), w.npu()).cpu(), F.linear(x, w))


def test_rounding__matmul_gradient():
    a, b, grad = torch.randn(32, 128), torch.randn(128, 32, requires_grad=True), torch.randn(32, 32)
    (actual,) = torch.autograd.grad(a.npu() @ b.npu(), b, grad.npu())
    (expected,) = torch.autograd.grad(a @ b, b, grad)
    assert_close(actual, expected)


def test_rounding__matrix_times_vector():
    a, v = torch.randn(64, 128), torch.randn(128)
    assert_close(a.npu().mv(v.npu()).cpu(), a.mv(v))


def test_rounding__fused_operator():
    x, w = torch.randn(32, 128), torch.randn(32, 128)
    assert_close(torch_npu.npu_linear(x.npu(), w.npu()).cpu(), F.linear(x, w))


def test_excess__fused_operator_with_a_wrong_factor():
    x, w = torch.randn(32, 128), torch.randn(32, 128)
    assert_close(torch_npu.npu_linear(x.npu(), w.npu()).cpu(), F.linear(x, w) * 1.02)


def test_unverified__a_factor_far_smaller_than_hf32():
    x, w = torch.randn(32, 128), torch.randn(32, 128)
    assert_close(torch_npu.npu_linear(x.npu(), w.npu()).cpu(), F.linear(x, w) * 1.00001)


def test_unverified__a_cast_that_errs_as_hf32_does():
    x, w = torch.randn(32, 128), torch.randn(32, 128)
    assert_close(torch_npu.npu_linear(x.npu(), w.half().float().npu()).cpu(), F.linear(x, w))


def test_unverified__products_that_the_reference_does_not_show():
    x, w = torch.randn(32, 128), torch.randn(32, 128)
    assert_close(torch_npu.npu_linear(x.npu(), w.npu()).cpu(), (x[:, None] * w).sum(-1))
