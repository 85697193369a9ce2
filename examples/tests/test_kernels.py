import kernels
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def test_split_k_matmul():
    a, b = torch.randn(64, 512).half(), torch.randn(512, 64).half()
    expected = a.float() @ b.float()
    assert_close(kernels.split_k_matmul(a, b), expected, atol=0.02, rtol=0, check_dtype=False)


def test_layer_norm():
    x = torch.randn(16, 96).half()
    assert_close(kernels.layer_norm(x), F.layer_norm(x, (96,)), atol=1e-3, rtol=1e-3)


def test_mean_loss():
    losses = torch.rand(400, 32).bfloat16()
    assert_close(kernels.mean_loss(losses), losses.mean(0))


def test_softmax():
    x = (torch.randn(32, 128) * 5).half()
    assert_close(kernels.softmax(x), x.softmax(-1))


def test_column_sums():
    x = torch.randn(1024, 256).half()
    assert_close(kernels.column_sums(x), x.sum(0))


def test_rms_norm():
    x = torch.randn(32, 64)
    assert torch.allclose(kernels.rms_norm(x), F.rms_norm(x, (64,), eps=1e-6), atol=1e-5)
