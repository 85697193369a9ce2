"""Writes what other inputs showed into a test's result."""

from copy import deepcopy

from msgspec.structs import replace

from tolbot.model.checks import Check, CheckKey
from tolbot.model.equalities import is_untraced_equality
from tolbot.model.failure_rates import FailureRate
from tolbot.model.results import Failure
from tolbot.run.seeds.investigation import cause_of
from tolbot.run.seeds.survey import Survey


def store(survey: Survey, worst: dict[CheckKey, Check]) -> None:
    """Gives each failing check its rate, and makes the test fail as it does on the `worst` inputs.

    So a reader that knows nothing of seeds sees a failure. The test's result on its own input is kept in `own_input`.
    """
    test = survey.test
    # An `==` that stays an ordinary error on the own input has no check to carry its rate.
    for check in filter(is_untraced_equality, test.checks):
        if test.failure and test.failure.kind == "exception" and survey.trials and check.key not in survey.kept:
            test.failure.rate, worst = survey.rate_of(check.key), {}
    worst = {key: replace(check, discarded=False) for key, check in worst.items()}
    if worst or survey.errors:
        test.own_input = deepcopy(test)
        # The test caught these failures, which its outcome will no longer show.
        own = {
            c.key: replace(c, discarded=c.discarded or (test.outcome == "passed" and not c.passed)) for c in test.checks
        }
        test.checks = list((own | {key: _worse(own.get(key), check) for key, check in worst.items()}).values())
        test.outcome = "failed"
        if worst and not test.failure:
            check = next(iter(worst.values()))
            message = f"{check.name} fails on input {check.input_index}."
            test.failure = Failure(
                kind="check", message=message, finished=all(map(_lets_the_test_go_on, worst.values()))
            )
        _store_error(survey)
    for check in test.checks if test.outcome == "failed" else ():
        if not check.passed or check.diagnosis:
            tried = survey.trials and check.key not in survey.kept and survey.rate_of(check.key)
            check.failure_rate = tried if tried and tried.tried else FailureRate(int(not check.passed), 1)


def _worse(own: Check | None, other: Check) -> Check:
    """Returns the check on its worst input, unless diagnosis found a worse cause, or more about it, on its own."""
    if own is None or own.passed:
        return other
    ours, theirs = cause_of(own), cause_of(other)
    if ours.is_rounding:
        return other
    return own if ours.rank < theirs.rank or (ours is theirs and own.against and not ours.traits.offer) else other


def _lets_the_test_go_on(check: Check) -> bool:
    return check.stats is not None


def _store_error(survey: Survey) -> None:
    """Records the first error on another input, unless the test has one on its own."""
    test = survey.test
    if not survey.errors or (test.failure and (test.failure.then or test.failure.kind != "check")):
        return
    first = survey.errors[0]
    assert first.error
    if test.failure:
        test.failure.then, test.failure.finished = first.error.message, False
        test.failure.raised_at = first.error.raised_at
    else:
        test.failure = first.error
    test.failure.input_index = first.input_index
    test.failure.rate = FailureRate(len(survey.errors), len(survey.trials))
