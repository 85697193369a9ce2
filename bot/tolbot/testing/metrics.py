"""`record_metric`, which adds end-to-end evidence to a test's findings."""

from typing import SupportsFloat

from tolbot.capture import current
from tolbot.model.results import Metric
from tolbot.model.stats import json_float


def record_metric(name: str, value: SupportsFloat, baseline: SupportsFloat, *, higher_is_better: bool = True) -> None:
    """Puts a task metric, such as top-1 accuracy, beside the running test's findings.

    A relative loss above the `metric-loss` setting withdraws the test's suggestions. It never fails the test.
    """
    metric = Metric(str(name), json_float(float(value)), json_float(float(baseline)), bool(higher_is_better))
    if test := current.running_test():
        test.metrics.append(metric)
