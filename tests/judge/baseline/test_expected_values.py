"""Stored expected values that moved, with summaries of real tensors."""

import pytest
import torch
from msgspec.structs import replace

from support.builders import case, check, results, stats, tolerances
from tolbot.capture.stored_values import Summary
from tolbot.judge.pipeline import judge
from tolbot.model.against import BaseComparison
from tolbot.model.entries import Tolerance

pytestmark = pytest.mark.quick
ATOL = 1e-3
LARGE = torch.randn(200_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
NOISE = ATOL * torch.randn(200_000, generator=torch.Generator().manual_seed(1), dtype=torch.float64).sign()


def run_with(values, power=1.0, **fields):
    summary = Summary(power)
    summary.add(torch.as_tensor(values, dtype=torch.float64))
    return results(case(check(1e-9, **{"atol": ATOL, "stored": summary.finished()} | fields)))


def moves(new, old, head=None, **both):
    report = judge([run_with(new, **both | (head or {}))], tolerances(), base=[run_with(old, **both)])
    return [finding for finding in report.findings if finding.reasons == ["expected-changed"]]


def with_one_moved(values, by):
    values = values.clone()
    values[77_777] += by
    return values


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ([1.0, 2.0011], [1.0, 2.0]),
        ([2.0, 1.0], [1.0, 2.0]),
        ([1.0, float("nan")], [1.0, 2.0]),
        ([1.1, 2.1, 3.1], [1.0, 2.0]),
        ([2.0, 1.0, 3.0], [1.0, 2.0]),
        (LARGE + 1.1 * ATOL, LARGE),
        (with_one_moved(LARGE, 2 * ATOL), LARGE),
        (with_one_moved(LARGE + 0.5 * NOISE, 1.0), LARGE),
    ],
    ids=["one", "swapped", "nan", "replaced", "swapped-and-added", "all-of-many", "one-of-many", "one-among-noise"],
)
def test_a_move_beyond_the_tolerance_blocks(new, old):
    [finding] = moves(new, old)
    assert (finding.cause, finding.because, finding.blocking) == ("loosened", "unverified", True)


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ([1.0, 2.0009], [1.0, 2.0]),
        ([1.0, 1.5, 2.0], [1.0, 2.0]),
        ([2.0], [1.0, 2.0]),
        (LARGE + 0.99 * NOISE, LARGE),
        (LARGE + 0.99 * ATOL, LARGE),
        (with_one_moved(LARGE, 0.9 * ATOL), LARGE),
    ],
    ids=["within", "added", "removed", "noise", "shift", "one-of-many"],
)
def test_a_move_within_it_is_no_finding(new, old):
    assert not moves(new, old)


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({"tolerance": Tolerance(0.0, 1e-3)}, 0.1),
        ({"power": 2.0}, ATOL**0.5),
        ({"stats": stats(1e-9, scale="relative")}, 0.1),
    ],
    ids=["rtol", "squared", "relative"],
)
def test_the_tolerance_counts_in_the_unit_of_the_values(fields, allowed):
    assert not moves([100 + 0.9 * allowed], [100.0], **fields)
    assert moves([100 + 1.1 * allowed], [100.0], **fields)


def test_the_base_s_tolerance_decides_and_a_wider_one_is_a_finding_of_its_own():
    report = judge([run_with([1.01], atol=0.1)], tolerances(), base=[run_with([1.0])])
    assert sorted(finding.reasons[0] for finding in report.findings) == ["expected-changed", "loosened"]
    assert len({finding.id for finding in report.findings}) == 2


def test_a_case_that_is_added_in_front_moves_nothing():
    def run(*cases):
        tests = (run_with([value]).tests[0] for value in cases)
        return results(*(replace(t, id=f"t.py::t[e{i}]", parameters=f"e={cases[i]}") for i, t in enumerate(tests)))

    assert not judge([run(5.0, 1.0, 2.0)], tolerances(), base=[run(1.0, 2.0)]).findings
    assert judge([run(5.0, 2.0)], tolerances(), base=[run(1.0, 2.0)]).findings


def test_a_loop_that_a_failure_ended_moves_nothing():
    base = run_with(LARGE[:11], atol=1e-10)
    base.tests[0].failure.finished = False
    assert not judge([run_with(LARGE[:50], atol=1e-10, passed=True)], tolerances(), base=[base]).findings


def test_a_computed_reference_may_take_the_place_of_stored_values():
    assert not moves([5.0], [1.0], head={"stored": None})


@pytest.mark.parametrize(
    ("same_math", "rounding", "because"),
    [(False, None, "logic"), (True, 0.004, "rounding"), (True, 1e-7, "unverified"), (None, None, "unverified")],
)
def test_what_a_move_covers(same_math, rounding, because):
    against = BaseComparison(commit="a" * 40, same_math=same_math, explanation="", rounding=rounding)
    [finding] = moves([1.008], [1.0], head={"against": against})
    assert (finding.because, finding.against.same_math) == (because, same_math)
