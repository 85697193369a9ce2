import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.builders import check, stats
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Point, Stats, json_float
from tolbot.numerics.criteria import ELEMENTWISE, passes
from tolbot.numerics.sizing import round_up

pytestmark = pytest.mark.quick
seeded = settings(derandomize=True, database=None, max_examples=500, deadline=None)
VALUES = st.integers(-64, 64).map(lambda n: n / 8)
PAIRS = st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=6)
LIMITS = st.integers(0, 64).map(lambda n: n / 16)


def required_atol(pairs, rtol):
    return max(0, *(abs(actual - expected) - rtol * abs(expected) for actual, expected in pairs))


def relative(actual, expected):
    return abs(actual - expected) / abs(expected) if expected else math.inf if actual else 0


def measure(pairs, rtols=()):
    return Stats(
        shape=(len(pairs),),
        total=len(pairs),
        mismatched=0,
        max_abs=required_atol(pairs, 0),
        max_rel=json_float(max(relative(*pair) for pair in pairs)),
        rmse=0,
        expected_rms=math.hypot(*(expected for _, expected in pairs)) / math.sqrt(len(pairs)),
        expected_max=max(abs(expected) for _, expected in pairs),
        abs_at=Point((0,), *max(pairs, key=lambda pair: abs(pair[0] - pair[1]))),
        rel_at=Point((0,), *max(pairs, key=lambda pair: relative(*pair))),
        needs=[(rtol, required_atol(pairs, rtol)) for rtol in rtols if rtol],
    )


@seeded
@given(PAIRS, st.lists(LIMITS, max_size=2), LIMITS, LIMITS)
def test_the_statistics_never_contradict_the_elements(pairs, measured, atol, rtol):
    verdict, needed = ELEMENTWISE.passes(measure(pairs, measured), Tolerance(atol, rtol)), required_atol(pairs, rtol)
    assert verdict in (None, needed <= atol) or math.isclose(needed, atol)
    assert verdict is not None or rtol not in (0, *measured)


@seeded
@given(PAIRS, LIMITS, LIMITS)
def test_zeros_pass_agrees_with_comparing_zeros(pairs, atol, rtol):
    zeros = [(0, expected) for _, expected in pairs]
    expected = any(value for _, value in pairs) and required_atol(zeros, rtol) <= atol
    assert ELEMENTWISE.cost(measure(pairs), Tolerance(atol, rtol)).zeros_pass == expected


def test_the_smallest_error_caught_is_the_boundary():
    values, tolerance = [0.5, -4.0, 2.0], Tolerance(0.1, 0.01)
    least = ELEMENTWISE.cost(measure([(v, v) for v in values]), tolerance).smallest_error_caught
    within = [required_atol([(v * (1 + least * k), v) for v in values], 0.01) <= 0.1 for k in (0.99, 1.01)]
    assert within == [True, False]


def test_no_tolerance_passes_a_nan():
    assert ELEMENTWISE.passes(stats(0, nonfinite=1), Tolerance(1e300, 1e300)) is False


def test_the_real_comparators_outcome_overrides_the_statistics():
    """In half precision the comparator's own arithmetic can differ from float64's at the boundary."""
    assert passes(check(0.00501, passed=True), Tolerance(0.005)) is True
    assert passes(check(0.00499, passed=False), Tolerance(0.005)) is False


@pytest.mark.parametrize(
    ("value", "rounded"), [(0, 0), (0.0486, 0.05), (0.05, 0.05), (0.1 * 3, 0.3), (0.091, 0.1), (11, 20), (1.2e-7, 2e-7)]
)
def test_round_up(value, rounded):
    assert round_up(value) == rounded
