"""`assert_accurate` outside any tolbot session."""

import math
import subprocess
import sys
from collections import namedtuple

import pytest
import torch

import tolbot
from tolbot.tensors.ratio import measure_ratio


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def noisy(golden, size, dtype=torch.float32):
    return (golden + size * torch.randn_like(golden)).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "times", "multiplier", "passes"),
    [
        (torch.float32, 1.9, None, True),
        (torch.float32, 2.1, None, False),
        (torch.float16, 2.9, None, True),
        (torch.bfloat16, 2.9, None, True),
        (torch.bfloat16, 3.1, None, False),
        (torch.float32, 4.8, 5, True),
        (torch.bfloat16, 1.3, 1.2, False),
    ],
)
def test_the_rms_error_may_be_a_multiple_of_the_references(dtype, times, multiplier, passes):
    golden = torch.randn(100_000, dtype=torch.float64)
    operands = noisy(golden, 0.05 * times, dtype), noisy(golden, 0.05, dtype), golden, multiplier
    if passes:
        tolbot.assert_accurate(*operands)
    else:
        with pytest.raises(AssertionError, match=r"needs multiplier .* cosine similarity 0\.9"):
            tolbot.assert_accurate(*operands)


def test_one_wrong_element_in_a_million_fails_though_the_rms_passes():
    golden = torch.randn(1_000_000, dtype=torch.float64)
    actual = golden.bfloat16()
    actual[123] += 4
    ratio = measure_ratio(actual, golden.bfloat16(), golden)
    assert ratio.rmse < 3 * ratio.ref_rmse
    with pytest.raises(AssertionError, match="the greatest 4"):
        tolbot.assert_accurate(actual, golden.bfloat16(), golden)


def test_the_errors_agree_with_a_direct_calculation():
    golden = torch.randn(300_000, dtype=torch.float64)
    actual, reference = noisy(golden, 0.3), noisy(golden, 0.1)
    ratio = measure_ratio(actual, reference, golden)
    direct = [(side - golden).square().mean().sqrt().item() for side in (actual, reference)]
    assert [ratio.rmse, ratio.ref_rmse] == pytest.approx(direct)
    assert ratio.cosine == pytest.approx(torch.cosine_similarity(actual.double(), golden, dim=0).item())


def test_a_perfect_cosine_excuses_nothing():
    golden = torch.randn(100, dtype=torch.float64)
    with pytest.raises(AssertionError, match=r"cosine similarity 1\.000000"):
        tolbot.assert_accurate(100 * golden.float(), golden.float(), golden)


def test_a_reference_that_is_exact_by_luck_still_allows_an_ulp():
    golden = torch.tensor(1.5, dtype=torch.float64)
    tolbot.assert_accurate(golden.float().nextafter(torch.tensor(2.0)), golden.float(), golden)
    with pytest.raises(AssertionError):
        tolbot.assert_accurate(golden.float() + 1e-6, golden.float(), golden)


@pytest.mark.parametrize(
    ("actual", "reference", "golden", "passes"),
    [
        (-math.inf, -math.inf, -math.inf, True),
        (2.0, math.nan, 2.0, True),
        (3.0, math.nan, 2.0, False),
        (3.0, math.inf, 2.0, False),
        (math.inf, math.inf, 2.0, False),
        (math.nan, math.nan, math.nan, False),
        (2.0, -math.inf, -math.inf, False),
    ],
)
def test_values_that_are_not_finite_never_widen_the_rule(actual, reference, golden, passes):
    golden = torch.tensor([1, golden], dtype=torch.float64)
    assert (measure_ratio(torch.tensor([1, actual]), torch.tensor([1, reference]), golden).needed <= 2) is passes


def test_nested_values_are_named():
    pair = namedtuple("pair", "logits ids")
    golden, ids = torch.randn(50, dtype=torch.float64), torch.arange(3)
    with pytest.raises(AssertionError) as failure:
        tolbot.assert_accurate(
            {"out": pair(golden.float() * 1.01, ids + 1), "fine": golden.float().numpy()},
            {"out": pair(golden.float(), ids), "fine": golden.float(), "lost": 1.0},
            {"out": pair(golden, ids), "fine": golden, "lost": 1.0},
        )
    problems = [line.split(":")[0] for line in str(failure.value).splitlines()[1:]]
    assert problems == ["['out']['logits']", "['out']['ids']", "['lost']"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2), torch.ones(2), torch.ones(2)), TypeError, "is float32, not float64"),
        ((torch.ones(1), torch.ones(2), torch.ones(2).double()), AssertionError, "the shapes differ"),
        ((torch.ones(2).long(), torch.ones(2), torch.ones(2).double()), AssertionError, "the dtypes differ"),
        (([], [], []), ValueError, "nothing would be checked"),
        (([1.0], [1.0], 1.0), ValueError, "differ in structure"),
        ((1.0, 1.0, 1.0, math.nan), ValueError, "finite number above zero"),
    ],
)
def test_bad_arguments_are_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        tolbot.assert_accurate(*arguments)


def test_importing_tolbot_and_recording_a_metric_import_no_torch():
    code = "import sys, tolbot.plugin.entry; tolbot.record_metric('top-1', 1, 1); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
