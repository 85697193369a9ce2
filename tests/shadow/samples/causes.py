"""Failing tests, each named after the cause that it should get."""

import copy
import itertools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

HALF, BRAIN = torch.float16, torch.bfloat16
STATE = {"scale": 1.0}
WIDE = torch.linspace(-1, 1, 1000)
NARROW = WIDE.to(BRAIN)
SOFTPLUS = F.softplus(torch.linspace(-8, 8, 200).half().float())
CALLS = itertools.count()


def close(actual, expected, atol=1e-7):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0, check_dtype=False)


def unseen(function, *inputs, out=None):
    """Writes from another thread, which is as hidden from a dispatch mode as a Triton kernel is."""
    out = torch.empty_like(inputs[0]) if out is None else out
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: out.data.copy_(function(*inputs))).result()
    return out


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 16))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.slope, None


@torch.library.custom_op("sample::scaled_tanh", mutates_args=())
def scaled_tanh(x: torch.Tensor, scale: float) -> torch.Tensor:
    return unseen(lambda x: x.tanh() * scale, x)


def gradients(slope):
    x, grad = randn(64, 32).half().requires_grad_(), randn(64, 32).half()
    wide = x.detach().double().requires_grad_()
    Square.apply(x, slope).sin().backward(grad)
    (wide * wide).sin().backward(grad.double())
    return x.grad, wide.grad


@pytest.fixture
def matrices():
    return randn(32, 96).to(BRAIN), randn(96, 32).to(BRAIN)


@pytest.fixture(scope="module")
def shared_model():
    return mlp()


def exponents():
    return (torch.rand(1000) * 20 - 10).half()


def rows_of_mixed_scale():
    return (randn(16, 64) * torch.logspace(3, -3, 16)[:, None]).half(), randn(64, 64).half()


def without_last_row(x, w):
    return (x @ w).index_fill(0, torch.tensor([15]), 0)


def test_logic__wrong_only_where_values_are_small():
    x = exponents()
    torch.testing.assert_close(x.clamp(min=-5).exp(), x.float().exp().half())


def masked_scores(factor, low, scale=1.0):
    x, future = randn(16, 16), torch.ones(16, 16).triu(1).bool()
    return ((scores.masked_fill(future, low) * scale).double() for scores in (x @ x * factor, x.double() @ x.double()))


def test_rounding__beside_a_mask_of_finfo_min():
    close(*masked_scores(1.0, torch.finfo().min), atol=1e-8)


def test_logic__beside_a_mask_of_finfo_min():
    close(*masked_scores(1.001, torch.finfo().min), atol=1e-8)


def test_logic__beside_a_mask_that_is_rounded_too():
    close(*masked_scores(1.001, -1e30, scale=0.3), atol=1e-8)


def test_rounding__each_side_masks_with_its_own_finfo_min():
    x = randn(16, 16).to(BRAIN)
    out, ref = (y @ y * 0.3 + torch.full_like(y, torch.finfo(y.dtype).min).triu(1) for y in (x, x.float()))
    torch.testing.assert_close(out.float(), ref, atol=1e-5, rtol=4e-3)


def test_rounding__the_mask_fails_too():
    x, future = randn(16, 16).to(BRAIN), torch.ones(16, 16).triu(1).bool()
    close((x @ x).masked_fill(future, -1e9), (x.float() @ x.float()).masked_fill(future, -1e9))


def test_excess__beside_a_mask_that_fails_too():
    x, mask = randn(16, 16), torch.full((16, 16), -1e4).triu(1)
    close(unseen(lambda x: x @ x * 1.000003 + mask, x), x.double() @ x.double() + mask)


def test_logic__stored_beside_a_mask():
    out = F.silu(torch.tensor([-1.0, 0.0, 1.0, 2.0])).masked_fill(torch.arange(4) == 1, -(2.0**100))
    close(out, torch.tensor([-0.2689414, -(2.0**100), 0.7310686, 1.7615942]))


def test_logic__small_row_never_written():
    x, w = rows_of_mixed_scale()
    close(without_last_row(x, w), x.float() @ w.float(), atol=1e-4)


def test_unverified__kernel_wrong_only_where_values_are_small():
    x = exponents()
    torch.testing.assert_close(unseen(lambda x: x.clamp(min=-5).exp(), x), x.float().exp().half())


def test_unverified__kernel_never_writes_a_small_row():
    x, w = rows_of_mixed_scale()
    close(unseen(without_last_row, x, w), x.float() @ w.float(), atol=1e-4)


def test_rounding__kernel_on_rows_of_mixed_scale():
    x, w = rows_of_mixed_scale()
    close(unseen(lambda x, w: x[:, :32] @ w[:32] + x[:, 32:] @ w[32:], x, w), x.float() @ w.float(), atol=1e-4)


def test_rounding__difference_that_the_old_tolerance_allows():
    x = randn(500).relu().to(BRAIN)
    close(x.sqrt(), x.double().sqrt() + 1e-9, atol=1e-5)


def test_unverified__float32_kernel_with_a_faint_fault():
    x, fault = torch.rand(64, 4096), randn(64).sign() * 1e-3
    close(unseen(lambda x: x.sum(-1) + fault, x, out=torch.empty(64)), x.double().sum(-1))


def sigmoid_then_sum(last):
    x, scale = randn(8, 257).to(BRAIN), torch.tensor([1.0] * 256 + [last])
    close(unseen(lambda x: x.sigmoid() * scale, x).sum(-1).float(), x.float().sigmoid().sum(-1), atol=1e-2)


def test_unverified__kernel_fault_under_the_rounding_of_a_later_sum():
    sigmoid_then_sum(0.0)


def test_rounding__kernel_before_a_sum():
    sigmoid_then_sum(1.0)


def test_unverified__constant_made_in_bfloat16():
    x = randn(64, 64)
    close(x * torch.tensor(3072**0.5, dtype=BRAIN), x * 3072**0.5)


def test_unstable__table_made_in_float16():
    x = randn(64, 32)
    close(x + torch.linspace(0, 1, 32, dtype=HALF).sin(), x + torch.linspace(0, 1, 32).sin())


def test_rounding__narrow_constant_that_is_exact():
    x = randn(64, 64)
    close(x.exp() * torch.tensor(0.5, dtype=BRAIN), x.double().exp() / 2, atol=1e-9)


def test_rounding__inputs_made_in_numpy():
    a, b = np.random.randn(32, 256), np.random.randn(256, 32)
    out = torch.tensor(a, dtype=torch.float32) @ torch.tensor(b, dtype=torch.float32)
    np.testing.assert_allclose(out.numpy(), a @ b, rtol=1e-6)


def test_logic__inputs_made_in_numpy():
    a = np.random.randn(32, 256).astype(np.float32)
    np.testing.assert_allclose(torch.from_numpy(a).std(-1).numpy(), a.astype(float).std(-1), rtol=1e-6)


def test_rounding__float32_numpy_reference_near_zero():
    x, w = randn(128, 256).half(), randn(256, 128).half()
    np.testing.assert_allclose((x @ w).numpy(), x.float().numpy() @ w.float().numpy(), rtol=1e-4)


def test_unverified__sum_of_items():
    x = torch.rand(8, 50).half()
    assert np.allclose(sum(row.sum().item() for row in x), x.float().sum().item(), rtol=1e-7)


def test_rounding__interpolation_coordinates():
    x = randn(1, 3, 48, 48)
    close(*(F.interpolate(t, (101, 101), mode="bilinear") for t in (x, x.double())))


def test_rounding__literal_input_rounded_and_literal_result_right():
    out = torch.tensor([0.1, 1.3, 2.7, -0.4], dtype=BRAIN).softmax(0)
    close(out, torch.tensor([0.054376, 0.180535, 0.732107, 0.032981]), atol=1e-4)


def test_logic__rare_bug_on_small_values():
    x = randn(512).to(BRAIN)
    close((x * 2).exp().masked_fill(x < -3.3, 0), (x.float() * 2).exp(), atol=1e-4)


def test_unverified__small_values_against_numpy_in_float32():
    x = (np.random.rand(1000) * 30 - 20).astype(np.float32)
    out = torch.exp2(torch.from_numpy(x).clamp(min=-10) * math.log2(math.e))
    np.testing.assert_allclose(out.numpy(), np.exp(x), atol=1e-6, rtol=0)


def test_rounding__golden_made_from_inputs_already_cast():
    close(F.softplus(torch.linspace(-8, 8, 200).half()), SOFTPLUS, atol=1e-5)


def shy_sigmoid(x, error=0.0):
    """Takes another path under a dispatch mode, as some of PyTorch's own functions do."""
    out = x.sigmoid() if torch._C._len_torch_dispatch_stack() else (x / 2).tanh() / 2 + 0.5
    return out + error * x.sign()


def test_rounding__other_bits_under_the_shadow():
    x = randn(500)
    close(shy_sigmoid(x), x.double().sigmoid(), atol=1e-9)


def test_unverified__faint_bug_and_other_bits_under_the_shadow():
    x = randn(500)
    close(shy_sigmoid(x, 2e-8), x.double().sigmoid(), atol=1e-9)


def test_rounding__backward():
    close(*gradients(2.0))


def test_logic__backward():
    close(*gradients(2.05))


def test_rounding__fixture(matrices):
    a, b = matrices
    close(a @ b, a.double() @ b.double())


def test_rounding__views_and_writes_in_place():
    x = randn(32, 32).half()
    out, wide = x.clone(), x.double()
    for target in (out, wide):
        target[::2].mul_(1.7).add_(target.t()[1::2].clone())
        target.diagonal().div_(3)
    close(out.t(), wide.t())


def test_logic__write_through_the_wrong_view():
    x = randn(32, 32).half()
    out, wide = x.clone(), x.double()
    out[:-1].mul_(1.02)
    close(out, wide.mul_(1.02))


def test_rounding__out_argument():
    a, out = randn(32, 32).half(), torch.empty(0, dtype=HALF)
    torch.mm(a, a, out=out)
    close(out, a.double() @ a.double())


def test_rounding__autocast(shared_model):
    x = randn(16, 32)
    with torch.autocast("cpu", BRAIN):
        out = shared_model(x).float().softmax(-1)
    close(out, shared_model(x).softmax(-1))


def test_rounding__autocast_backward():
    model, x = mlp(), randn(16, 32)
    expected = torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
    with torch.autocast("cpu", BRAIN):
        loss = model(x).float().square().sum()
    close(torch.autograd.grad(loss, model[0].weight)[0], expected)


def test_logic__autocast():
    x, w = randn(16, 32), randn(32, 32)
    with torch.autocast("cpu", BRAIN):
        out = (x @ w).float() * 1.03
    close(out, x @ w)


def test_rounding__copied_module_with_buffers():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    x = randn(4, 3, 12, 12)
    model(x)
    narrow = copy.deepcopy(model).eval().to(BRAIN)
    with torch.inference_mode():
        close(narrow(x.to(BRAIN)).float(), model.eval()(x))


def test_rounding__running_statistics():
    narrow, wide, x = nn.BatchNorm1d(64).half(), nn.BatchNorm1d(64).double(), randn(32, 64).half()
    narrow(x), wide(x.double())
    close(narrow.running_var, wide.running_var)


def test_rounding__complex():
    x = randn(16, 64, dtype=torch.complex64)
    close(torch.fft.fft(x).conj() * x, torch.fft.fft(x.cdouble()).conj() * x.cdouble())


def test_logic__complex():
    x = randn(16, 64, dtype=torch.complex64)
    close(torch.fft.fft(x) * x, torch.fft.fft(x.cdouble()).conj() * x.cdouble())


def test_rounding__float64():
    a, b, c = (randn(40, 40, dtype=torch.float64) for _ in range(3))
    close((a @ b) @ c, a @ (b @ c), atol=1e-16)


def test_rounding__float64_against_numpy():
    x = randn(32, 32, dtype=torch.float64)
    close(x.softmax(-1), torch.from_numpy(softmax_in_numpy(x.numpy())), atol=1e-19)


def test_logic__float64():
    a = randn(40, 40, dtype=torch.float64)
    close(a * 3.14159265359, a * math.pi, atol=1e-16)


def test_rounding__fused_attention():
    q, k, v = (randn(2, 2, 64, 32).to(BRAIN) for _ in range(3))
    close(F.scaled_dot_product_attention(q, k, v), F.scaled_dot_product_attention(q.double(), k.double(), v.double()))


def test_rounding__property_of_a_shared_result():
    q = torch.linalg.qr(randn(32, 32))[0]
    projector = q[:, :8] @ q[:, :8].T
    close(projector @ projector, projector, atol=1e-9)


def test_rounding__signs_of_singular_vectors():
    a = randn(24, 24)
    u, s, vh = torch.linalg.svd(a)
    close(u * s @ vh, a)


def test_rounding__against_zero():
    x = randn(200, 32).half()
    close((x - x.mean(0)).sum(0), torch.zeros(32))


def test_rounding__random_operator_runs_once():
    x = randn(64, 64).half()
    torch.manual_seed(1)
    out = F.dropout(x, 0.3) * 1.1
    torch.manual_seed(1)
    close(out, F.dropout(x.double(), 0.3) * 1.1)


def test_rounding__numbers():
    x = torch.rand(500).half()
    close(x.exp().mean().item(), x.double().exp().mean().item())


def test_rounding__number_from_numpy_in_float32():
    x = torch.rand(1000)
    close(float(np.exp(x.numpy()).sum()), x.double().exp().sum().item(), atol=1e-9)


def test_rounding__number_fed_back():
    x = randn(500).half()
    close(x / x.norm().item(), x.double() / x.double().norm())


def test_rounding__allclose():
    x = randn(500).half()
    assert torch.allclose(x.exp().double(), x.double().exp(), atol=1e-7, rtol=0)


def test_rounding__numpy_reference():
    x = randn(32, 32) * 3
    np.testing.assert_allclose(x.softmax(-1).numpy(), softmax_in_numpy(x.double().numpy()), atol=1e-10, rtol=0)


def test_logic__numpy_reference():
    x = randn(32, 32) * 3
    np.testing.assert_allclose((x * 1.001).softmax(-1).numpy(), softmax_in_numpy(x.double().numpy()), atol=1e-10)


def softmax_in_numpy(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_rounding__trip_through_numpy():
    x = randn(32, 32)
    close(torch.tensor(softmax_in_numpy(x.numpy())), x.double().softmax(-1), atol=1e-10)


def test_excess__trip_through_numpy():
    x = randn(32, 32)
    close(torch.from_numpy(softmax_in_numpy(x.numpy() * 1.001)), x.double().softmax(-1), atol=1e-10)


def test_rounding__custom_operator():
    x = randn(64, 64).half()
    close(scaled_tanh(x, 1.5), x.double().tanh() * 1.5)


def test_excess__custom_operator():
    x = randn(64, 64).half()
    close(scaled_tanh(x, 1.51), x.double().tanh() * 1.5)


def test_rounding__opaque_kernel_given_its_own_cast():
    x = randn(64, 64) * 2
    close(unseen(torch.exp, x.half()), x.exp())


def test_rounding__opaque_kernel_adds_into_zeros():
    x = randn(64, 64).half()
    close(unseen(torch.exp, x, out=torch.zeros_like(x)).sum(0), x.double().exp().sum(0))


def test_excess__opaque_kernel_writes_a_recycled_buffer():
    x = randn(64, 64).half()
    for _ in range(3):
        out = unseen(lambda x: x.exp() * 1.01, x)
    close(out, x.double().exp())


def test_unverified__both_sides_opaque():
    x = randn(64, 64).half()
    close(unseen(torch.exp, x), unseen(torch.exp, x.float()))


def test_rounding__literal():
    out = torch.tensor([0.5, 1.0, 1.5, 2.0], dtype=BRAIN).sin()
    close(out, torch.tensor([0.479426, 0.841471, 0.997495, 0.909297]))


def test_reference__literal_with_four_digits():
    close(torch.tensor([0.5, 1.0, 1.5, 2.0]).sin(), torch.tensor([0.4794, 0.8415, 0.9975, 0.9093]))


def test_logic__literal_wrong_in_its_last_digits():
    close(torch.tensor([0.5, 1.0, 1.5, 2.0]).sin(), torch.tensor([0.4794, 0.8418, 0.9975, 0.9093]))


def test_logic__round_literal_is_meant_exactly():
    close(torch.tensor([1.0, 4.0, 9.0]).sqrt() * 1.01, torch.tensor([1.0, 2.0, 3.0]))


def test_unverified__literal_too_coarse():
    close(torch.tensor([1.0, 2.0, 3.0]) * 1.11, torch.tensor([1.1, 2.2, 3.3]))


def test_logic__short_constant_in_the_kernel():
    x = randn(256)
    close(torch.exp2(x * torch.tensor(1.4427)), x.exp())


def test_rounding__golden_file():
    torch.manual_seed(7)
    close(randn(256).half().exp(), torch.load("golden.pt"))


def test_reference__passed_first():
    x = randn(20, 64).half()
    reference = torch.zeros(64, dtype=HALF)
    for row in x:
        reference = reference + row
    torch.testing.assert_close(reference, x.float().sum(0).half(), atol=1e-7, rtol=0)


def test_unstable__reference():
    x = randn(300, 64).half()
    close(x.float().sum(0).half(), sum(x))


def test_unverified__each_side_draws_its_own_input():
    close(randn(4096).square().mean(), randn(4096).square().mean())


def test_unverified__two_results_with_the_same_bits():
    x = torch.rand(64).half() + 1
    right, wrong = x * 2, (x.float() * 2.0001).half()
    results = [right.tolist(), wrong.tolist()]
    np.testing.assert_allclose(results[0], (x.double() * 2.0001).numpy(), rtol=1e-9)


def test_unverified__python_arithmetic_fed_back():
    x = randn(500).half()
    close(x.float() / math.sqrt(x.square().sum().item()), x.double() / x.double().norm(), atol=1e-9)


def test_logic__though_the_error_was_printed():
    x = randn(500).half()
    out, ref = x.sigmoid() * math.log(2), x.double().sigmoid() * 0.7
    print((out - ref).abs().max().item())
    close(out, ref)


def test_rounding__number_that_happens_to_be_round():
    x = torch.linspace(0.3, 1.7, 12).to(BRAIN)
    assert math.isclose(x.exp().sum().item(), x.double().exp().sum().item(), abs_tol=1e-6)


def test_logic__float32_constants_on_a_float64_side():
    x = randn(16, 2, dtype=torch.float64)
    close(x @ torch.tensor([[0.1, 0.3], [0.7, 0.9]]).to(x), x @ x.new_tensor([[0.1, 0.3], [0.7, 0.9]]), atol=1e-14)


def test_rounding__result_in_half_that_the_test_widens():
    def embed(x):
        return x.sin().half()

    x = randn(64, 64)
    torch.testing.assert_close(embed(x).float(), x.sin())


def test_rounding__float64_reference_with_the_same_float32_angles():
    x = randn(64, 32)
    close(*(t * (torch.arange(32.0) * 1.7).cos().to(t.dtype) for t in (x, x.double())), atol=1e-12)


def test_rounding__inputs_cast_at_import():
    close(NARROW.exp(), WIDE.exp())


def test_logic__inputs_cast_at_import():
    close(NARROW.exp() * 1.03, WIDE.exp())


@contextmanager
def scaled_backend(name, factor):
    original = torch.library.get_kernel(f"aten::{name}", "CPU")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda keys, *args: original.call_boxed(keys, *args) * factor, "CPU", with_keyset=True)
        yield


def test_excess__broken_backend():
    a = randn(48, 48).to(BRAIN)
    with scaled_backend("mm", 1.02):
        out = (a @ a).relu()
    close(out, (a @ a).relu())


def test_unverified__broken_backend_of_a_coarse_kernel():
    x = randn(1, 3, 16, 16).to(BRAIN)
    with scaled_backend("upsample_bilinear2d", 1.01):
        out = F.interpolate(x, size=24, mode="bilinear")
    close(out, F.interpolate(x.double(), size=24, mode="bilinear"))


def test_logic__finite_differences():
    x = randn(64, dtype=torch.float64)
    close(((x + 1e-3).sin() - x.sin()) / 1e-3, x.cos())


def test_unverified__faint_bug():
    x = randn(8, 1536).to(BRAIN)
    close(x / x.std(-1, keepdim=True), x.double() / x.double().std(-1, correction=0, keepdim=True))


def test_logic__fault_smaller_than_the_rounding():
    x = randn(64, 256).to(BRAIN)
    close(x / x.std(-1, keepdim=True), x.double() / x.double().std(-1, correction=0, keepdim=True))


def test_unverified__stray_half():
    x, w = randn(32, 32), randn(32, 32)
    close((x @ w).half().float(), x @ w)


def test_unverified__input_through_half_on_one_side_of_a_line():
    x, w = randn(32, 32), randn(32, 32)
    close((x.half().float() @ w).tanh(), (x @ w).tanh())


def test_rounding__one_function_in_two_dtypes_and_then_in_float32():
    x, w = randn(32, 32), randn(32, 32)

    def logits(dtype):
        scaled = w / 8
        return (x.to(dtype) @ scaled.to(dtype)).float()

    close(logits(BRAIN).log_softmax(-1), logits(torch.float32).log_softmax(-1))


def test_unverified__stray_cast_where_autocast_is_off():
    x, w = randn(32, 32), randn(32, 32)
    with torch.autocast("cpu", BRAIN, enabled=False):
        out = (x @ w).bfloat16().float().tanh()
    close(out, (x @ w).tanh())


def test_unverified__opaque_kernel_with_a_half_buffer():
    def kernel(x):
        return unseen(torch.exp, x, out=torch.empty_like(x, dtype=HALF)).float()

    x = randn(64, 64)
    close(kernel(x), x.exp())


def test_rounding__test_asks_for_half():
    x, w = randn(32, 32), randn(32, 32)
    close((x.half() @ w.half()).float(), x @ w)


def test_unstable__positions_in_bfloat16():
    x = randn(300).to(BRAIN)
    close(x * (torch.arange(300, dtype=BRAIN) / 100).float().cos(), x.double() * (torch.arange(300.0) / 100).cos())


def test_unverified__counts_in_bfloat16():
    x = randn(300).to(BRAIN)
    close(x * torch.arange(300, dtype=BRAIN), x.double() * torch.arange(300.0))


def test_unverified__flipped_mask():
    x = randn(128, 128).to(BRAIN)
    out, wide = x * 1.01 + 0.3, x.double() * 1.01 + 0.3
    close(torch.where(out > 1.1, out + 0.1, out), torch.where(wide > 1.1, wide + 0.1, wide))


def test_unverified__flipped_floor():
    x = torch.rand(128, 128).half() + 30
    close((x * 1.01).floor() + x, (x.double() * 1.01).floor() + x.double())


def test_rounding__mask_on_a_continuous_function():
    x = randn(128, 128).to(BRAIN)
    out, wide = x * 1.01 + 0.3, x.double() * 1.01 + 0.3
    close(torch.where(out > 1.1, out, 1.1), torch.where(wide > 1.1, wide, 1.1))


def test_logic__bug_on_other_inputs_only():
    x = randn(64, 64).half()
    scale = 1.0 if torch.initial_seed() == STATE.setdefault("first", first_seed()) else 1.01
    close(x.exp() * scale, x.double().exp())


def first_seed():
    """The seed of the run's own input, which replays share through a file."""
    if not os.path.exists("seed.txt"):
        with open("seed.txt", "w") as file:
            file.write(str(torch.initial_seed()))
    with open("seed.txt") as file:
        return int(file.read())


def test_logic__later_iteration_of_a_loop():
    for scale in (1.0, 1.0, 1.02):
        x = randn(64, 64).half()
        close(x.exp() * scale, x.double().exp())


def test_nondeterministic__unseeded():
    x = randn(64)
    close(x + time.perf_counter_ns() % 997 * 1e-6 + 1e-3, x)


def test_nondeterministic__changes_its_own_state():
    x = randn(64)
    close(x + (next(CALLS) + 1) * 1e-5, x)


def test_passes_and_leaves_state_behind():
    STATE["scale"] = 1.00001


def test_nondeterministic__test_order():
    x = randn(64)
    close(x * STATE["scale"], x)


def test_nonfinite__one_nan_among_equal_values():
    close(torch.tensor([1.0, math.nan]), torch.tensor([1.0, 2.0]))


def test_exact__shape():
    close(torch.ones(3), torch.ones(4))


def test_exact__integers():
    close(torch.tensor([3]), torch.tensor([4]))


def test_exact__bitwise():
    x = randn(64)
    close(x * 0.1 * 10, x, atol=0)


def test_error__exception():
    raise TypeError("unsupported")
