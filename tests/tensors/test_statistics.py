import math

import pytest
import torch

from tolbot.model.entries import Tolerance
from tolbot.tensors import statistics
from tolbot.tensors.chunks import digest
from tolbot.tensors.error_summary import make_picture

SHAPES = [(), (7,), (90, 100), (5, 300), (3, 200_000), (300_001,), (40, 50, 90)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_statistics_equal_those_of_a_direct_float64_computation(shape, dtype):
    torch.manual_seed(len(shape))
    expected = torch.randn(shape[::-1], dtype=dtype).permute(list(reversed(range(len(shape)))))
    actual = expected + torch.randn(shape, dtype=dtype) * 0.1
    tolerance = Tolerance(0.05, 0.01)
    stats = statistics.measure(actual, expected, [0.01])
    statistics.count_mismatches(stats, actual, expected, tolerance, False)

    difference, size = (actual.cdouble() - expected.cdouble()).abs(), expected.cdouble().abs()
    assert stats.mismatched == (~torch.isclose(actual, expected, 0.01, 0.05)).sum()
    assert stats.max_abs == pytest.approx(difference.max().item(), rel=1e-6)
    assert stats.max_rel == pytest.approx((difference / size).max().item(), rel=1e-6) or (size == 0).any()
    assert stats.rmse == pytest.approx(difference.square().mean().sqrt().item(), rel=1e-4)
    assert stats.needs[0][1] == pytest.approx(max((difference - 0.01 * size).max().item(), 0), rel=1e-5)
    assert difference[stats.abs_at.index].item() == pytest.approx(stats.max_abs, rel=1e-6)


def test_nonfinite_elements_are_counted_and_the_rest_still_measured():
    actual, expected = torch.tensor([math.nan, math.inf, 1.5, 1.0]), torch.tensor([1.0, math.inf, 1.0, 0.0])
    stats = statistics.measure(actual, expected)
    statistics.count_mismatches(stats, actual, expected, Tolerance(0.75), False)
    assert (stats.mismatched, stats.nonfinite, stats.nonfinite_kind) == (2, 1, "nan")
    assert (stats.max_abs, stats.max_rel) == (1.0, "inf")


@pytest.mark.parametrize(("value", "dtype"), [(1e30, torch.float32), (1e-30, torch.float32), (1e300, torch.float64)])
def test_squares_neither_overflow_nor_underflow(value, dtype):
    expected = torch.full((100_000,), value, dtype=dtype)
    assert statistics.measure(expected * 2, expected).rmse == pytest.approx(value, rel=1e-6, abs=0)


def test_a_passing_check_makes_one_small_transfer_and_never_waits_for_another():
    """The meta device stands in for an accelerator: any read of a value raises."""
    actual, expected = torch.empty(3, 5_000_000, device="meta"), torch.empty(3, 5_000_000, device="meta")
    transfers = []

    class Transfers(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.tolist:
                transfers.append(args[0].numel())
                return torch.ones(args[0].shape).tolist()
            return func(*args, **(kwargs or {}))

    with Transfers():
        statistics.measure(actual, expected, [0.01])
    assert transfers == [6 * 12]


def test_a_digest_sees_every_bit_but_not_the_layout():
    x = torch.randn(4, 6)
    assert digest(x) == digest(x.T.contiguous().T)
    assert len({digest(t) for t in (x, x.view(6, 4), x.nextafter(x + 1), torch.tensor(0.0), torch.tensor(-0.0))}) == 5


@pytest.mark.parametrize(
    ("wrong", "where"),
    [
        ((3, slice(None)), "only in one row, [3, :]"),
        ((slice(None), 9), "only in one column, [:, 9]"),
        ((slice(None), slice(96, None)), "only in the last tile, [:, 96:100]"),
        ((2, 5), "at one element, [2, 5]"),
        ((slice(None, None, 7), slice(None, None, 9)), "scattered"),
        ((slice(None), slice(None)), "everywhere"),
    ],
)
def test_where_the_mismatches_lie(wrong, where):
    actual = torch.zeros(40, 100)
    actual[wrong] = 2
    picture = make_picture(actual, torch.zeros(40, 100), Tolerance(0.1), False)
    count = int(actual.count_nonzero())
    assert (picture.where, sum(map(sum, picture.grid)), picture.histogram) == (where, count, [(1, count)])
