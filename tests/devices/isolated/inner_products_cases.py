"""Emulated TF32 is rounding where the matmuls are inside a larger operator or a compiled graph, too."""

import copy

import pytest
import torch
from torch.testing import assert_close

from support.compiler import needs_a_compiler
from tolbot.devices.cpu import CpuDevice
from tolbot.shadow.direct import diagnose


def plain():
    a, b = torch.randn(32, 128), torch.randn(128, 32)
    assert_close((a @ b).relu() + 1, (a.double() @ b.double()).relu().float() + 1)


def compiled():
    a, b = torch.randn(32, 128), torch.randn(128, 32)
    actual = torch.compile(lambda a, b: (a @ b).relu() + 1)(a, b)
    assert_close(actual, (a.double() @ b.double()).relu().float() + 1)


@torch.no_grad()
def fast_path_of_a_transformer_layer():
    layer, x = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 8, 32)
    assert_close(layer(x), copy.deepcopy(layer).double()(x.double()).float())


@torch.no_grad()
def fast_path_of_attention():
    layer, x = torch.nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(2, 8, 32)
    wide = x.double()
    assert_close(layer(x, x, x)[0], copy.deepcopy(layer).double()(wide, wide, wide)[0].float())


def matrix_exp():
    a = torch.randn(32, 32) / 8
    assert_close(torch.linalg.matrix_exp(a), torch.linalg.matrix_exp(a.double()).float())


def cdist():
    a, b = torch.randn(32, 64), torch.randn(32, 64)
    assert_close(torch.cdist(a, b), torch.cdist(a.double(), b.double()).float())


@pytest.mark.parametrize(
    "case",
    [
        plain,
        pytest.param(compiled, marks=needs_a_compiler),
        fast_path_of_a_transformer_layer,
        fast_path_of_attention,
        matrix_exp,
        cdist,
    ],
)
def test_it_is_rounding(case):
    CpuDevice().configure("emulated-tf32")

    (verdict,) = diagnose(case)

    assert (verdict.cause, verdict.reason, verdict.precision) == ("rounding", None, "TF32"), verdict.explanation


def test_it_is_a_fault_where_no_flag_allows_it():
    CpuDevice().configure("emulated-tf32")
    device = CpuDevice()
    device.reduced_precision = lambda: (False, False)

    (verdict,) = diagnose(fast_path_of_attention, device=device)

    assert (verdict.cause, verdict.operator) == ("excess", "aten._native_multi_head_attention")
