"""Operators that an A100 runs, implemented on the test device or taken from the CPU."""

import os

import torch
from torch.nn import functional as F
from torch.testing import assert_close

library = torch.library.Library("aten", "IMPL")


def cudnn_rnn(x, weights, _stride, _buffer, h, c, *_options):
    x, h, c, *weights = (tensor.cpu() for tensor in (x, h, c, *weights))
    results = torch.lstm(x, (h, c), weights, True, 1, 0.0, False, False, False)
    return *(tensor.npu() for tensor in results), torch.empty(0).npu(), torch.empty(0).npu()


def lower_right(query, key):
    rows, columns = query.shape[-2], key.shape[-2]
    return torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)


def flash_attention(query, key, value, *_options, **_named):
    query, key, value = (tensor.cpu() for tensor in (query, key, value))
    out = F.scaled_dot_product_attention(query, key, value, lower_right(query, key))
    return out.npu(), *(torch.empty(0).npu() for _ in range(3)), 0, 0, *(torch.empty(0).npu() for _ in range(3))


def with_no_form(x, *_options, **_named):
    return (x.cpu() * 2).npu()


library.impl("_cslt_compress", with_no_form, "PrivateUse1")
library.impl("_cudnn_rnn", cudnn_rnn, "PrivateUse1")
library.impl("_scaled_dot_product_flash_attention", flash_attention, "PrivateUse1")


@torch.no_grad()
def test_rounding__cudnn_lstm():
    """On CUDA every `nn.LSTM`, `nn.GRU` and `nn.RNN` is this operator."""
    model, x, zeros = torch.nn.LSTM(16, 16), torch.randn(8, 4, 16), torch.zeros(1, 4, 16).npu().half()
    weights = [weight.npu().half() for weight in model.parameters()]
    options = 2, 16, 0, 1, False, 0.0, False, False, [], None
    actual = torch._cudnn_rnn(x.npu().half(), weights, 4, None, zeros, zeros, *options)[0]
    assert_close(actual.cpu().float(), model(x)[0])


def test_rounding__fused_dropout():
    """On CUDA `F.dropout` is this operator, with a boolean mask."""
    x = torch.randn(64, 64)
    torch.manual_seed(1)
    actual = torch.native_dropout(x.half(), 0.25, True)[0]
    torch.manual_seed(1)
    assert_close(actual.float(), torch.native_dropout(x, 0.25, True)[0])


def test_rounding__causal_lower_right():
    """On CUDA `torch.nn.attention.bias.causal_lower_right` makes this call."""
    query, key, value = (torch.randn(1, 2, length, 16).half() for length in (4, 32, 32))
    actual = torch.ops.aten._scaled_dot_product_flash_attention(query.npu(), key.npu(), value.npu(), 0.0, True)[0]
    expected = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), lower_right(query, key))
    assert_close(actual.cpu().float(), expected)


def test_rounding__autotuned_kernel():
    """Like `triton.autotune` and `cudnn.benchmark`, each process settles on an order of summation of its own."""
    x = torch.randn(64, 1024, device="npu")
    order = torch.randperm(1024, generator=torch.Generator().manual_seed(os.getpid())).npu()
    assert_close(x[:, order].sum(1), x.sum(1), atol=1e-7, rtol=0)


def test_unverified__operator_with_no_form():
    x = torch.randn(64)
    assert_close(torch._cslt_compress(x.npu()).cpu(), x)


@torch.no_grad()
def test_unverified__lstm_with_dropout():
    model, x = torch.nn.LSTM(16, 16, num_layers=2, dropout=0.5), torch.randn(8, 4, 16)
    expected = model.eval()(x)[0]
    model.npu().train()
    with torch.inference_mode():
        assert_close(model(x.npu())[0].cpu(), expected)


STATE = {"scale": 1.0}


def test_passes__and_leaves_state_behind():
    STATE["scale"] = 1.002


def test_nondeterministic__state_is_not_taken_for_autotuning():
    x = torch.randn(256).half()
    assert_close(x.npu().exp().float().cpu() * STATE["scale"], x.float().exp())
