"""Checks that are a failing `==` of integers. One stays in the results only if its integers were chosen in torch.

It is recorded as `discarded`, so the test's failure is an ordinary error until diagnosis has traced the integers.
"""

from tolbot.model.checks import Check
from tolbot.model.results import Results

# The `comparator` of such a check. A passing `==` is never recorded.
EQUALITY = "=="


def is_untraced_equality(check: Check) -> bool:
    return check.comparator == EQUALITY and check.discarded


def drop_untraced_equalities(results: Results) -> None:
    for test in results.tests:
        if any(map(is_untraced_equality, test.checks)):
            test.checks = [check for check in test.checks if not is_untraced_equality(check)]
