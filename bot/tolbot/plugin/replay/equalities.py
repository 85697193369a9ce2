"""Lets a replay on another input go on past a failing `==`, as it does past any other check."""

from tolbot.capture.stored_values import StoredSummaries
from tolbot.capture.watcher import Outcome
from tolbot.model.results import TestResult


class FailingEqualities:
    """A listener for each `==` of integers that fails. Stored tokens fit no other input, and must not end the test."""

    def __init__(self) -> None:
        self._stored = StoredSummaries()

    def __call__(self, outcome: Outcome) -> None:
        if outcome.comparison.written:
            outcome.goes_on = True
            self._stored(outcome)

    def mark_stored(self, result: TestResult) -> TestResult:
        for check in result.checks:
            check.stored = check.stored or self._stored.of(check.key)
        return result
