"""Checks whose names say whether an operand is stored. Each stored one holds 1.25 and 2.5, or just 1.25."""

import json
import queue
import unittest
from pathlib import Path

import golden_helpers
import numpy as np
import pytest
import testing_data
import torch
from golden_helpers import IMPORTED
from torch.testing import assert_close

CALLS = []
TABLE = {"cpu": [1.25, 2.5], "cuda": [1.26, 2.5]}
CASES = json.loads(Path("cases.json").read_text())


def out():
    return torch.tensor([1.0, 2.0]) * 1.25


def same(actual, expected):
    assert (actual - expected).abs().max() < 1e-3


def typed():
    return torch.tensor([1.25, 2.5])


def counted():
    CALLS.append(None)
    return torch.tensor([1.25, 2.5])


@pytest.fixture
def loaded():
    return torch.load("golden.pt")


def test_stored_inline():
    assert_close(out(), torch.tensor([1.25, 2.5]))


def test_stored_first():
    golden = torch.tensor([[1.25, 2.5]], dtype=torch.float64).to(out().dtype).view(-1)
    assert torch.allclose(golden, out())


def test_stored_in_a_table():
    expected = torch.tensor(TABLE["cpu"])
    assert out().shape == expected.shape
    assert_close(out().to(expected.dtype), expected)


def test_stored_list():
    assert out().tolist() == pytest.approx([1.25, 2.5])


def test_stored_number():
    assert abs(out()[0].item() - 1.25) < 1e-3


def test_stored_number_in_numpy_s_assertion():
    np.testing.assert_almost_equal(out()[0].item(), 1.25, decimal=3)


def test_stored_array_in_a_bound():
    error = np.abs(out().numpy() - np.array([1.25, 2.5])).max()
    assert error < 1e-3


def test_stored_and_passed_to_a_helper():
    same(out(), torch.tensor([1.25, 2.5]))


def test_stored_and_returned_by_a_helper():
    assert_close(out(), typed())


def test_stored_file():
    np.testing.assert_allclose(out().numpy(), np.load("golden.npy"))


def test_stored_file_in_a_fixture(loaded):
    assert_close(out(), loaded)


def test_stored_in_a_conftest_fixture(from_conftest):
    np.testing.assert_allclose(out(), from_conftest)


def test_stored_beside_its_input():
    got = torch.tensor(CASES["input"]) * 1.25
    assert_close(got, torch.tensor(CASES["output"]))


def test_stored_and_imported():
    assert_close(out(), torch.tensor(IMPORTED))


def test_stored_in_another_module():
    assert_close(out(), torch.tensor(golden_helpers.IMPORTED))


@pytest.mark.parametrize(("scale", "want"), [(1.25, [1.25, 2.5])], ids=[""])
def test_stored_parameter(scale, want):
    assert_close(torch.tensor([1.0, 2.0]) * scale, torch.tensor(want))


def test_stored_in_a_loop():
    for got, want in zip(out().tolist(), [1.25, 2.5], strict=True):
        assert got == pytest.approx(want)


def test_stored_in_a_comprehension():
    assert max(abs(got - want) for got, want in zip(out().tolist(), [1.25, 2.5], strict=True)) < 1e-3


def test_stored_in_a_branch():
    if torch.cuda.is_available():  # noqa: SIM108
        values = [1.26, 2.5]
    else:
        values = [1.25, 2.5]
    assert_close(out(), out().new_tensor(values))


class Expectations(dict):
    def get_expectation(self):
        return self["cpu"]


def test_stored_for_each_device():
    expectations = Expectations({"cpu": [1.25, 2.5]})
    assert_close(out(), torch.tensor(expectations.get_expectation()))


def test_stored_archive():
    with np.load("golden.npz") as archive:
        np.testing.assert_allclose(out(), archive["out"])


def test_stored_in_another_unit():
    assert_close(out(), torch.tensor([125.0, 250.0]) / 100)


def test_stored_in_a_relative_bound():
    want = torch.tensor([1.25, 2.5])
    assert (out() - want).norm() / want.norm() < 1e-3, describe(want)


def describe(values):
    return str(values)


def test_an_index_is_not_evaluated_again():
    losses, done = [1.25, 2.5], queue.Queue()
    done.put(0), done.put(1)
    for value in out():
        assert abs(value.item() - losses[done.get(block=False)]) < 1e-3


def test_stored_by_keyword():
    assert_close(out(), atol=1e-3, rtol=0, expected=torch.tensor([1.25, 2.5]))


def test_stored_file_in_a_bound():
    temperature_file = Path("golden.npy")
    assert np.abs(out().numpy() - np.load(temperature_file)).max() < 1e-3


def test_stored_in_a_submodule():
    assert_close(out(), torch.tensor(testing_data.bert.LOGITS))


class TestClass(unittest.TestCase):
    EXPECTED = 1.25

    def test_stored_attribute(self):
        self.assertAlmostEqual(out()[0].item(), self.EXPECTED)


def test_computed_reference():
    x = torch.tensor([1.0, 2.0])
    assert_close(out(), x * 1.25)


def test_computed_round_trip():
    x = torch.tensor([1.25, 2.5])
    assert_close(torch.exp(torch.log(x)), x)


def test_computed_round_trip_by_methods():
    x = torch.tensor([1.25, 2.5])
    y = x.log()
    assert_close(y.exp(), x)


def test_computed_round_trip_with_the_input_first():
    x = torch.tensor([1.25, 2.5])
    assert_close(x, torch.exp(torch.log(x)))


def test_computed_by_keyword():
    assert_close(out(), atol=1e-3, rtol=0, expected=out())


def test_an_open_file_is_not_read_again():
    with open("two.npy", "rb") as stream:
        for value in out():
            assert abs(value.item() - np.load(stream)) < 1e-3


def test_a_helper_is_not_called_again():
    assert (out() - counted()).abs().max() < 1e-3
    assert len(CALLS) == 1


def test_computed_in_place():
    x = torch.tensor([1.0, 2.0])
    x.mul_(1.25)
    assert_close(x, out())


def test_computed_sum():
    total = 0.0
    for value in out():
        total += value.item()
    assert total == pytest.approx(out().sum().item())


def test_computed_and_saved(tmp_path):
    torch.save(out(), tmp_path / "out.pt")
    assert_close(out(), torch.load(tmp_path / "out.pt"))


def test_computed_by_the_project():
    from library import constant

    assert_close(constant(), out())


def test_long_loop():
    for got, want in zip(torch.arange(300.0), np.load("long.npy"), strict=True):
        assert got.item() == pytest.approx(want)


def test_large_file():
    assert_close(torch.ones(1_000_000) * 0.1, torch.load("large.pt"))
