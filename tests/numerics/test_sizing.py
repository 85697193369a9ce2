import math

import pytest
from msgspec.structs import replace

from support.builders import check, stats
from tolbot.model.entries import Tolerance
from tolbot.model.stats import Point
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.numerics.sizing import size_tolerance, size_without_replays

pytestmark = pytest.mark.quick
CODE = Tolerance(1e-5, 1e-4)
# Values of about 10, in 288 elements.
STATS = stats()


@pytest.mark.parametrize(
    ("requirements", "current", "statistics", "sized"),
    [
        ([RequiredTolerance(0.011), RequiredTolerance(0.021)], CODE, STATS, Tolerance(0.03, 1e-4)),
        ([RequiredTolerance(0.04, 0.0011), RequiredTolerance(0.04, 0.0015)], CODE, STATS, Tolerance(1e-5, 0.002)),
        ([RequiredTolerance(0.04, 0.0003), RequiredTolerance(0.04, 0.0015)], CODE, STATS, Tolerance(0.04, 1e-4)),
        ([RequiredTolerance(0.02, 0.0015)], CODE, STATS, Tolerance(0.02, 1e-4)),
        ([RequiredTolerance(0.04, 0.0015)], CODE, stats(total=4), Tolerance(0.04, 1e-4)),
        ([RequiredTolerance(40, 0.2)], CODE, STATS, Tolerance(40, 1e-4)),
        ([RequiredTolerance(0.04, 0.0015)], CODE, None, Tolerance(1e-5, 0.002)),
        ([RequiredTolerance(2e-5, 0.0015)], CODE, None, Tolerance(2e-5, 1e-4)),
        ([RequiredTolerance(1e-9)], CODE, STATS, CODE),
        ([RequiredTolerance(12.15)], Tolerance(multiplier=2), STATS, Tolerance(multiplier=20)),
        ([RequiredTolerance(math.inf)], CODE, STATS, None),
    ],
    ids=[
        *("the worst input", "steady and tighter", "unsteady", "not much tighter", "few elements", "a large rtol"),
        *("rtol grows least", "atol grows least", "never tighter", "ratio", "no number"),
    ],
)
def test_size(requirements, current, statistics, sized):
    assert size_tolerance(requirements, current, statistics) == sized


def test_the_margin_is_on_the_error_and_not_on_what_rtol_leaves_of_it():
    point, current = Point((), 10.0102, 10.0), Tolerance(0, 0.001)
    statistics = stats(0.0102, max_rel=0.00102, abs_at=point, rel_at=point, expected_max=10.0, total=1)
    current = Tolerance(1e-8, 0.001)
    assert size_without_replays(check(1, tolerance=current, stats=statistics), current) == Tolerance(0.006, 0.001)


@pytest.mark.parametrize(
    ("comparator", "max_rel", "sized"),
    [
        ("assert_close", 2e-6, Tolerance(0, 3e-6)),
        ("assert_close", 0.01, Tolerance(0, 0.02)),
        ("numpy.assert_allclose", 2e-6, Tolerance(0, 3e-6)),
        ("numpy.assert_allclose", 0.01, Tolerance(3e-5, 1e-7)),
    ],
)
def test_a_purely_relative_check_stays_relative(comparator, max_rel, sized):
    current = Tolerance(0, 1e-7)
    failing = check(1, comparator=comparator, tolerance=current, stats=stats(2e-5, max_rel=max_rel))
    assert size_without_replays(failing, current) == sized


@pytest.mark.parametrize(
    ("atol", "mixed", "wanted"),
    [
        (0.25, (0.05, 0.04, 0.04), Tolerance(0.3)),
        (0.35, (0.05, 0.04, 0.04), Tolerance(0.05, 0.02)),
        (0.35, (0.3, 0.07, 0.06), Tolerance(0.07, 0.05)),
        (0.35, (0.33, 0.31, 0.25), Tolerance(0.4)),
        (0.35, (), Tolerance(0.4)),
    ],
)
def test_both_components_rise_only_where_that_saves_a_check_from_catching_little(atol, mixed, wanted):
    stats = replace(STATS, expected_rms=1.0)
    assert size_tolerance([RequiredTolerance(atol, mixed_atols=mixed)], Tolerance(0.01), stats) == wanted
