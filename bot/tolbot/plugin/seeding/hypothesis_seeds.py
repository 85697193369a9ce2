"""Makes hypothesis draw the same examples in every process, and different ones for each input index."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import pytest
import wrapt

from tolbot.protocol.job import Job


class HypothesisSeeds:
    """Seeds `@given` tests and state machines."""

    def __init__(self, job: Job | None) -> None:
        self._job = job
        self._own_seeds: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
        self._prepare: Callable[[Any], Any] = lambda test: test
        wrapt.register_post_import_hook(self._hook_state_machines, "hypothesis.stateful")

    def seed(self, item: pytest.Item, seed: int, input_index: int) -> None:
        self._prepare = partial(self._seeded, item.config, seed, input_index)
        test: Any = getattr(item, "function", None)
        if hasattr(test, "hypothesis"):
            # A decorator around `@given` has copies of the attributes that hypothesis reads.
            test = inspect.unwrap(test, stop=lambda outer: not hasattr(vars(outer)["__wrapped__"], "hypothesis"))
            self._prepare(test)

    def _hook_state_machines(self, stateful: Any) -> None:
        """Seeds a state machine's `@given` function when it is created, which is only while its test runs."""
        if make := getattr(stateful, "get_state_machine_test", None):
            stateful.get_state_machine_test = lambda *args, **kwargs: self._prepare(make(*args, **kwargs))

    def _seeded(self, config: pytest.Config, seed: int, input_index: int, test: Any) -> Any:
        """Seeds a `@given` function and returns it. A test that fixes its own seed keeps it at input index 0."""
        own_seed = self._own_seeds.setdefault(test, test._hypothesis_internal_use_seed)
        settings = test._hypothesis_internal_use_settings
        fixed = own_seed is not None or settings.derandomize or config.getoption("hypothesis_seed", None) is not None
        test._hypothesis_internal_use_seed = own_seed if fixed and not input_index else seed
        test._hypothesis_internal_use_settings = self._repeatable(settings)
        # Hypothesis also draws literals from the modules imported so far, which depend on the tests collected.
        providers: Any = sys.modules.get("hypothesis.internal.conjecture.providers")
        if providers:
            providers._get_local_constants = lambda: providers._local_constants
        return test

    def _repeatable(self, settings: Any) -> Any:
        """Returns `settings` without the example database and, under `tolbot run`, without shrinking.

        Stored examples differ from run to run, and shrinking draws examples that no replay would.
        """
        hypothesis = sys.modules["hypothesis"]
        changes: dict[str, object] = {"database": None}
        if self._job:
            changes["phases"] = [phase for phase in settings.phases if phase.name in ("explicit", "generate", "target")]
        if self._job and self._job.serves_replays:
            changes |= {"deadline": None, "suppress_health_check": list(hypothesis.HealthCheck)}
        return hypothesis.settings(settings, **changes)
