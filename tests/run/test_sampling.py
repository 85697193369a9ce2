"""When sizing may stop early, and when the test's own input may stand for the worst."""

import pytest

from support import builders
from tolbot.model.entries import Tolerance
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.run.sampling import Sample, Sampling

STEADY = [0.0100, 0.0102, 0.0099, 0.0101, 0.0098, 0.0100]


def sampled(errors, elements=512 * 512, stored_expected=False):
    samples = []
    for index, error in enumerate(errors):
        stats = builders.stats(error, total=elements, shape=(elements,))
        hashes = (f"actual {index}", "expected" if stored_expected else f"expected {index}")
        required = RequiredTolerance(1.5 * error, 100.0, min_peak=1.0)
        samples.append(Sample(index, hashes, builders.check(error, atol=0.001, stats=stats), stats, required))
    return Sampling(Tolerance(0.001, 0.0), samples)


def test_steady_errors_on_large_results_end_sizing():
    sampling = sampled(STEADY)
    assert sampling.settled and sampling.own_input_covers_worst
    assert sampling.proposal().atol == 0.02


@pytest.mark.parametrize(
    "sampling",
    [
        pytest.param(sampled(STEADY[:5]), id="five inputs"),
        pytest.param(sampled(STEADY, elements=1000), id="small results"),
        pytest.param(sampled([0.012, 0.004, 0.010, 0.003, 0.011, 0.005]), id="scattered errors"),
        pytest.param(sampled([0.0130, 0.0131, 0.0129, 0.0135, 0.0132, 0.0130]), id="a late input raised the digit"),
    ],
)
def test_sizing_goes_on(sampling):
    assert not sampling.settled
    assert not sampling.own_input_covers_worst


def test_an_input_beyond_the_margin_of_the_tests_own_is_diagnosed_itself():
    sampling = sampled([0.0088, 0.0134, *[0.011] * 10])
    assert sampling.settled and not sampling.own_input_covers_worst
    assert sampling.worst.input_index == 1


def test_against_a_stored_value_the_worst_input_is_diagnosed_itself():
    sampling = sampled(STEADY, stored_expected=True)
    assert sampling.settled and not sampling.own_input_covers_worst
