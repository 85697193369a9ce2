"""Tests the shadow's own rounding against PyTorch's."""

import math

import pytest
import torch

from tolbot.shadow.analysis.stochastic_rounding import StochasticRounder
from tolbot.tensors.dtypes import bits, literal_precision, round_to_bits, ulp

pytestmark = pytest.mark.quick

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_to_nearest_and_the_ulp_are_the_dtypes_own(dtype):
    x = torch.rand(2000, dtype=torch.float64) * 100 + 1
    held = x.to(dtype)
    assert torch.equal(round_to_bits(x, bits(dtype)), held.double())
    assert torch.equal(ulp(held.double(), dtype), held.nextafter(held * 2).double() - held.double())


@pytest.mark.parametrize("dtype", DTYPES)
def test_stochastic_rounding_is_unbiased_and_leaves_exact_values_alone(dtype):
    x, rounder = torch.rand(200_000, dtype=torch.float64) + 1, StochasticRounder()
    rounded = rounder.round(x, bits(dtype))
    error, nearest = rounded - x, x.to(dtype).double() - x
    assert torch.equal(rounded, rounded.to(dtype).double())
    assert torch.equal(rounder.round(rounded, bits(dtype)), rounded)
    assert error.mean().abs() < 0.01 * error.std()
    assert error.std() / nearest.std() == pytest.approx(math.sqrt(2), rel=0.02)


def test_stochastic_rounding_respects_subnormals_and_infinities():
    x = torch.tensor([1e-7, -3e-6, math.inf, -math.inf, 0.0], dtype=torch.float64)
    rounded = StochasticRounder().round(x, 11, torch.finfo(torch.float16).tiny)
    assert torch.equal(rounded, rounded.half().double())
    assert rounded[2:].tolist() == [math.inf, -math.inf, 0.0]


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.4794, -0.0012], (5e-5, 4)), ([123.4, 7.0], (0.05, 4)), ([1.0, 0.25, -3.5], (0.0, 12))],
)
def test_typed_digits(values, expected):
    assert literal_precision(torch.tensor(values)) == pytest.approx(expected)


def test_computed_values_do_not_look_typed():
    assert literal_precision(torch.randn(100)) is None
