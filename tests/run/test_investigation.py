"""The steps of a diagnosis, against scripted replays."""

import pytest
from msgspec.structs import replace

from support.builders import CODE, case, check, nonfinite, stats
from tolbot.model.causes import Cause
from tolbot.model.reasons import Reason
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError
from tolbot.protocol.verdict import Verdict, because
from tolbot.run.investigation import Investigation
from tolbot.run.priority import worst_first

pytestmark = pytest.mark.quick
ROUNDING = Verdict(cause=Cause.ROUNDING, explanation="Rounding.", reference_rms=10.0)
LOGIC = because(Reason.TWINS_DIFFER, "they differ")


def investigate(
    error=lambda index: 0.02,
    verdict=lambda index: ROUNDING,
    bits=str,
    stop=lambda request: None,
    total=288,
    strictness=1,
    shadow_error=None,
):
    """Each argument says what a replay of that index shows. Returns the diagnosis and the requests."""
    test = case(check(error(0), digests=("0", "0")))
    key, requests = test.checks[0].key, []

    def replay(request):
        if request.shadow and shadow_error:
            return Replay(result=case(), error=shadow_error, operand_hashes={}, required={})
        size, hashes = error(request.input_index), (bits(request.input_index),) * 2
        measured = check(size, atol=request.overrides.get(key, CODE).atol / strictness, digests=hashes)
        measured.stats.total = total
        return Replay(
            result=case(measured),
            error=None,
            operand_hashes={key: hashes},
            required={key: RequiredTolerance(1.5 * size, min_peak=40.0)},
            verdicts={key: replace(verdict(request.input_index))} if request.shadow else {},
        )

    steps = Investigation(test, {}).steps()
    try:
        request = next(steps)
        while True:
            requests.append(request)
            request = steps.throw(failure) if (failure := stop(request)) else steps.send(replay(request))
    except StopIteration:
        return test.checks[0].diagnosis, requests


def test_rounding_is_sized_on_the_worst_input_and_confirmed_on_others():
    found, _ = investigate(error=lambda index: 0.04 if index == 2 else 0.02)
    assert (found.cause, found.proposed.atol, found.confirmed, found.confirmations > 0) == (
        "rounding",
        0.06,
        True,
        True,
    )


def test_a_fault_is_not_sized():
    found, requests = investigate(verdict=lambda index: LOGIC)
    assert (found.cause, found.reasons, found.proposed) == ("logic", ["twins-differ"], None)
    assert {request.input_index for request in requests} == {0}


def test_the_input_that_sets_the_size_must_be_rounding_too():
    found, _ = investigate(lambda index: 0.2 if index == 2 else 0.02, lambda index: LOGIC if index == 2 else ROUNDING)
    assert (found.cause, found.proposed) == ("logic", None)


def test_a_miss_in_confirming_joins_the_inputs():
    found, _ = investigate(error=lambda index: 0.1 if index == 17 else 0.02)
    assert (found.proposed.atol, found.confirmed) == (0.2, True)


def test_an_error_that_keeps_growing_is_unconfirmed():
    found, _ = investigate(error=lambda index: 0.01 * 1.2**index)
    assert (found.cause, found.reasons) == ("unverified", ["unconfirmed"])


def test_fixed_inputs_are_sized_alone():
    found, _ = investigate(bits=lambda index: "0")
    assert (found.inputs, found.confirmed, found.confirmations) == (1, True, 0)


def test_the_runner_vetoes_what_would_blind_the_check():
    found, _ = investigate(error=lambda index: 30.0)
    assert (found.cause, found.withheld, found.reasons) == ("rounding", True, ["zeros-pass"])


def test_another_error_than_the_runs_points_to_test_order():
    in_the_run = iter([0.2])
    found, _ = investigate(error=lambda index: next(in_the_run, 0.02), bits=lambda index: "other")
    assert found.reasons == ["test-order"]


def test_other_last_bits_on_an_accelerator_are_diagnosed():
    found, _ = investigate(bits=lambda index: f"other {index}")
    assert (found.cause, found.reasons) == ("rounding", [])


@pytest.mark.parametrize(
    ("stop", "reason"),
    [
        (lambda request: request.shadow and OutOfBudgetError("no time"), "out-of-time"),
        (lambda request: request.input_index == 3 and ReplayError("it crashed"), "replay-failed"),
        (lambda request: request.shadow and ReplayError("it crashed"), "replay-failed"),
    ],
)
def test_an_interrupted_diagnosis_verifies_nothing(stop, reason):
    found, _ = investigate(stop=stop)
    assert (found.cause, found.reasons) == ("unverified", [reason])


@pytest.mark.parametrize(
    "ending",
    [
        {"stop": lambda request: request.input_index == 3 and OutOfBudgetError("no time")},
        {"stop": lambda request: request.shadow and request.input_index and OutOfBudgetError("no time")},
        {"verdict": lambda index: because(Reason.OUT_OF_TIME, "no time") if index else ROUNDING},
    ],
)
def test_rounding_that_time_left_unsized_keeps_its_verdict_and_a_size_for_its_own_input(ending):
    found, _ = investigate(error=lambda index: 0.2 if index == 2 else 0.02, **ending)
    assert (found.cause, found.reasons, found.withheld, found.confirmed) == ("rounding", ["unsized"], True, False)
    assert (found.proposed.atol, found.inputs) == (0.03, 1)


def test_a_veto_on_another_input_stands():
    lossy = because(Reason.LOSSY_FORMULA, "the formula loses digits")
    found, _ = investigate(lambda index: 0.04 if index == 2 else 0.02, lambda v: lossy if v == 2 else ROUNDING)
    assert (found.cause, found.withheld, found.reasons) == ("rounding", True, ["lossy-formula"])


@pytest.mark.parametrize(
    ("errors", "total", "inputs", "confirmations", "shadowed"),
    [
        ({2: 0.016}, 100_000, 3, 3, [0]),
        ({2: 0.016}, 288, 16, 8, [0, 2]),
        ({4: 0.021}, 100_000, 5, 3, [0]),
        ({2: 0.04}, 100_000, 5, 3, [0, 2]),
        (dict.fromkeys(range(4, 24, 2), 0.035) | {2: 0.04}, 100_000, 16, 8, [0, 2]),
    ],
    ids=["steady", "few elements", "a new digit", "one outlier", "unsteady"],
)
def test_sizing_stops_once_the_tolerance_settles(errors, total, inputs, confirmations, shadowed):
    found, requests = investigate(error=lambda index: errors.get(index, 0.015), total=total)
    assert (found.inputs, found.confirmations, found.confirmed) == (inputs, confirmations, True)
    assert [request.input_index for request in requests if request.shadow] == shadowed


def test_a_bug_on_the_last_input_of_a_short_sizing_is_found():
    found, _ = investigate(lambda v: 0.2 if v == 5 else 0.02, lambda v: LOGIC if v == 5 else ROUNDING, total=100_000)
    assert (found.cause, found.proposed) == ("logic", None)


@pytest.mark.parametrize(("errors", "tried"), [({}, [0]), ({2: 0.04}, [2, 0])])
def test_the_comparator_tries_a_settled_tolerance_on_the_input_that_set_it(errors, tried):
    _, requests = investigate(error=lambda index: errors.get(index, 0.015), total=100_000)
    assert [request.input_index for request in requests if request.overrides] == tried


def test_a_settled_tolerance_that_the_comparator_refuses_is_unconfirmed():
    found, _ = investigate(error=lambda index: 0.04 if index == 2 else 0.015, total=100_000, strictness=2)
    assert (found.cause, found.reasons, found.confirmations) == ("unverified", ["unconfirmed"], 0)


def test_an_exception_that_only_the_float64_replay_has_is_in_the_finding():
    found, _ = investigate(shadow_error="RuntimeError: no dispatch modes")
    assert (found.reasons, "RuntimeError: no dispatch modes" in found.explanation) == (["replay-failed"], True)


def test_the_worst_failures_go_first_with_those_that_share_their_fixtures():
    checks = {"a": check(0.01), "b": check(0.02), "c": check(5.0), "d": nonfinite()}
    checks["large values"] = check(9.0, stats=stats(9.0, expected_rms=1e9))
    cases = [Investigation(case(one, id=name), {}) for name, one in checks.items()]
    ordered = worst_first(cases, {"a": "module", "c": "module", "b": ""})
    assert [one.test.id for one in ordered] == ["d", "c", "a", "b", "large values"]
