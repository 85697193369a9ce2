"""The order of diagnosis, which matters when time runs out."""

import math
from collections.abc import Mapping, Sequence

from tolbot.model.checks import Check
from tolbot.run.investigation import Investigation


def worst_first(cases: Sequence[Investigation], fixture_keys: Mapping[str, str]) -> list[Investigation]:
    """Sorts investigations by their relative error, largest first.

    Tests with the same key in `fixture_keys` follow the worst of them, so that their fixtures are built only once.
    """
    groups: dict[object, list[Investigation]] = {}
    for case in sorted(cases, key=lambda case: -max(map(_relative_error, case.test.checks), default=0.0)):
        groups.setdefault(fixture_keys.get(case.test.id) or case, []).append(case)
    return [case for group in groups.values() for case in group]


def _relative_error(check: Check) -> float:
    """Returns a failing check's greatest absolute difference over the expected values' RMS. Zero if it passed."""
    if check.passed or check.discarded:
        return 0.0
    stats = check.stats
    return math.inf if stats is None or stats.nonfinite else stats.max_abs / (stats.expected_rms or 1.0)
