"""What `--seeds` makes of a test's other inputs, against scripted replays."""

import pytest

from support.builders import CODE, case, check
from tolbot.model.causes import Cause
from tolbot.model.failure_rates import FailureRate
from tolbot.model.reasons import Reason
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError
from tolbot.protocol.verdict import Verdict, because
from tolbot.run.seeds.investigation import WorstInputs
from tolbot.run.seeds.outcome import store
from tolbot.run.seeds.survey import Survey

pytestmark = pytest.mark.quick
ROUNDING = Verdict(cause=Cause.ROUNDING, explanation="Rounding.", reference_rms=10.0)
LOGIC = because(Reason.TWINS_DIFFER, "they differ")


def try_inputs(error, n=20, draws="unseeded", verdict=lambda index: ROUNDING, stop=lambda request: None, expected=str):
    """The functions say what a replay of an input shows. Returns the test's result, and the requests."""
    test, requests = case(check(error(0)), draws=draws), []
    key = test.checks[0].key

    def replay(request):
        index = request.input_index
        hashes = str(index), expected(index)
        result = case(check(error(index), atol=request.overrides.get(key, CODE).atol, digests=hashes))
        result.checks[0].stats.total = 512 * 512
        if not getattr(request, "raises", False):
            result.outcome, result.failure = "passed", None
        return Replay(
            result=result,
            error=None,
            operand_hashes={key: hashes},
            required={key: RequiredTolerance(1.5 * error(index), min_peak=40.0)},
            verdicts={key: verdict(index)} if request.shadow else {},
        )

    def serve(steps):
        try:
            request = next(steps)
            while True:
                requests.append(request)
                request = steps.throw(failure) if (failure := stop(request)) else steps.send(replay(request))
        except StopIteration:
            pass

    serve((survey := Survey(test, range(1, n))).steps())
    serve((worst := WorstInputs(survey)).steps())
    store(survey, worst.checks)
    return test, requests


def failing_on(errors):
    return lambda index: errors.get(index, 0.001)


def test_the_worst_cause_wins_over_the_largest_error():
    test, _ = try_inputs(failing_on({3: 0.04, 5: 0.03, 9: 0.02}), verdict=lambda i: LOGIC if i == 9 else ROUNDING)
    (found,) = test.checks
    assert (found.input_index, found.diagnosis.cause, found.failure_rate) == (9, "logic", FailureRate(3, 20))
    assert (test.outcome, test.own_input.outcome) == ("failed", "passed")


def test_no_tolerance_is_confirmed_until_every_failing_input_is_shadowed():
    def stop(request):
        return OutOfBudgetError("time ran out") if request.shadow and request.input_index == 9 else None

    found = try_inputs(failing_on({3: 0.04, 9: 0.02}), stop=stop)[0].checks[0].diagnosis
    assert (found.reasons, found.confirmed, found.withheld) == (["unsized"], False, True)


def test_only_inputs_that_the_survey_did_not_try_confirm_a_tolerance():
    test, requests = try_inputs(lambda index: 0.011 if index == 3 else 0.0049, n=100)
    fresh = {request.input_index for request in requests if request.input_index >= 100}
    assert test.checks[0].diagnosis.confirmations == len(fresh) == 3


def test_many_inputs_fit_a_results_file_and_all_set_the_size():
    found = try_inputs(failing_on({2: 0.02, 700: 0.04}), n=1000)[0].checks[0].diagnosis
    assert (len(found.spread), max(found.spread), found.proposed.atol, found.confirmed) == (256, 0.04, 0.06, True)


def test_a_hang_ends_the_survey_and_is_reported():
    test, requests = try_inputs(failing_on({}), stop=lambda r: OutOfBudgetError() if r.input_index == 4 else None)
    assert (test.failure.kind, test.failure.input_index, test.failure.rate) == ("timeout", 4, FailureRate(1, 5))
    assert [request.input_index for request in requests] == [1, 2, 3, 4, 0]


def test_a_crash_that_a_new_process_does_not_repeat_is_not_the_inputs():
    crashes = [ReplayError("a replay ended its process")]
    test, _ = try_inputs(failing_on({}), stop=lambda r: crashes.pop() if r.input_index == 4 and crashes else None)
    assert (test.outcome, test.inputs, crashes) == ("passed", 20, [])


def test_a_test_that_no_replay_can_run_is_not_blamed():
    test, _ = try_inputs(failing_on({}), stop=lambda request: ReplayError("it was not collected"))
    assert (test.outcome, test.inputs, test.kept_input) == ("passed", 1, "state")


@pytest.mark.parametrize("n", [2, 20])
@pytest.mark.parametrize(
    ("error", "draws", "expected", "pinned"),
    [
        pytest.param(lambda i: 3.0 if i else 0.001, "seeded", str, True, id="far-off-on-all"),
        pytest.param(lambda i: 3.0 if i % 4 else 0.001, "seeded", lambda i: "golden", True, id="golden"),
        pytest.param(lambda i: 3.0 if i % 4 else 0.001, "seeded", str, False, id="a-bug-that-the-seed-avoids"),
        pytest.param(lambda i: 0.012 if i else 0.009, "seeded", lambda i: "eye", False, id="a-lucky-seed"),
        pytest.param(lambda i: 3.0 if i else 0.001, "unseeded", lambda i: "eye", False, id="no-seed"),
    ],
)
def test_expected_values_that_depend_on_the_seed_are_told_by_their_values(n, error, draws, expected, pinned):
    test, _ = try_inputs(error, n, draws, expected=expected)
    assert (test.outcome, test.kept_input) == (("passed", "seed") if pinned else ("failed", None))
