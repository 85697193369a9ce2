"""For `--device npu`. A test's name gives its cause, or says that it passes."""

import copy
import multiprocessing
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch_npu.testing import testcase

import tolbot


def use_the_device():
    torch.ones(4, device="npu").sum().item()


def test_passes__in_a_forked_process():
    child = multiprocessing.get_context("fork").Process(target=use_the_device)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_passes__tuning_a_pointwise_kernel():
    """torch_npu times each such kernel at its first launch with `benchmark_gpu`, which starts with this guard."""
    from torch._inductor.runtime import benchmarking

    x = torch.ones(4, device="npu")
    torch.compile(lambda x: x + 1, backend="aot_eager")(x)
    benchmarking.may_ban_benchmarking()


def test_rounding__lstm_under_inference_mode():
    model, x = torch.nn.LSTM(16, 16), torch.randn(8, 4, 16)
    moved = copy.deepcopy(model).npu().half()
    with torch.inference_mode():
        assert_close(moved(x.npu().half())[0].cpu().float(), model(x)[0])


def test_rounding__dropout_with_one_seed():
    """Both sides draw the same mask."""
    x = torch.randn(64, 64, device="npu")
    torch.manual_seed(1)
    actual = F.dropout(x.half(), 0.25)
    torch.manual_seed(1)
    assert_close(actual.float(), F.dropout(x, 0.25))


def test_rounding__gradients_of_two_matmuls():
    a, b = torch.randn(32, 128, device="npu"), torch.randn(128, 32, device="npu", requires_grad=True)
    (actual,) = torch.autograd.grad((a.half() @ b.half()).float().square().sum(), b)
    (expected,) = torch.autograd.grad((a @ b).square().sum(), b)
    assert_close(actual, expected)


def test_rounding__isclose():
    x = torch.randn(64, device="npu")
    assert torch.isclose(x.half().exp().float(), x.exp()).all()


def test_rounding__cube_math_type(monkeypatch):
    monkeypatch.setattr(torch.npu.matmul, "cube_math_type", torch.npu.CubeMathType.USE_HF32)
    a, b = torch.randn(32, 128), torch.randn(128, 32)
    assert_close(a.npu().mm(b.npu()).cpu(), a.mm(b))


def test_logic__true_float64():
    x = torch.rand(64, dtype=torch.float64).add(1).npu()
    assert_close(x + 1e-10, x, atol=1e-12, rtol=0)


def test_reference__reference_that_is_not_float64():
    """Expected: reference, with the advice to compute it on the CPU, since `.double()` gave float32."""
    x = torch.randn(64, 512, device="npu")
    assert_close(x.flip(1).cumsum(1)[:, -1], x.double().sum(1).float(), atol=1e-7, rtol=0)


def test_rounding__memory_statistics_are_reset():
    x = torch.randn(64)
    actual = x.npu().half().exp().cpu().float()
    torch.npu.reset_accumulated_memory_stats()
    assert_close(actual, x.exp())


COMPILE = partial(torch.compile, backend="aot_eager")


def test_passes__dropout_on_another_device():
    """The device draws other masks, so nothing can be compared."""
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Dropout(0.2))
    with pytest.raises(tolbot.CannotCheckError):
        tolbot.check_model(model, torch.randn(4, 32), device="npu", train=True)


def test_passes__tensor_that_is_no_parameter():
    weight = torch.randn(8, 8, device="npu")
    tolbot.check_model(lambda x: x @ weight, torch.randn(4, 8, device="npu"), compile=COMPILE)


class TestVendor(testcase.TestCase):
    def test_rounding__the_cpus_side_comes_first(self):
        """It misses 3e-4 absolutely and relatively, though not their sum."""
        x = torch.rand(256).half() / 16 + 0.05
        self.assertRtolEqual(x.float().exp().numpy(), x.npu().exp().cpu().float().numpy(), 3e-4)

    def test_rounding__assert_equal(self):
        x = torch.randn(64).half()
        self.assertEqual([x.npu().exp().float().cpu(), 1], [x.float().exp(), 1])

    def test_logic__assert_equal_of_a_wrong_factor(self):
        x = torch.randn(64, device="npu")
        self.assertEqual(x * 1.02, x, 1e-3)
