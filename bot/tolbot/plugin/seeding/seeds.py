"""Seeds each test from its id, so that order, sharding and xdist don't change its inputs."""

import hashlib
import random
from collections.abc import Generator
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from typing import Any

import pytest
import torch

from tolbot.devices.base import Device
from tolbot.plugin.seeding.autotuning import AutotunerChoices
from tolbot.plugin.seeding.generators import UnseededGenerators
from tolbot.plugin.seeding.hypothesis_seeds import HypothesisSeeds
from tolbot.plugin.seeding.rank_seeds import CONFTEST, RankSeeds
from tolbot.protocol.job import Job


class Seeder:
    """The pytest plugin that reseeds the generators before each collector, shared fixture and test."""

    def __init__(self, seed: int, job: Job | None = None) -> None:
        self.seed = seed
        # Replays draw other inputs by increasing this index.
        self.input_index = job.input_index if job else 0
        self.device: Device | None = None
        self._rank = RankSeeds(job.rank) if job and job.ranks > 1 else None
        # The names of the running collector's or test's parents, and then those of its fixtures.
        self._outer: list[str] = []
        self._numpy = import_module("numpy.random") if find_spec("numpy") else None
        self._hypothesis = HypothesisSeeds(job)
        self._autotuner = job and AutotunerChoices(job)
        self._test, self._generators = "", UnseededGenerators()
        self.reseed(CONFTEST)

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """Stops pytest-randomly from reseeding tests. It still shuffles, with this seed unless it was given one."""
        if hasattr(config.option, "randomly_seed"):
            config.option.randomly_reset_seed = False
            if config.option.randomly_seed == "default":
                config.option.randomly_seed = self.seed % 2**32

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._outer = _outer_names(collector)
        self.reseed(f"collect {collector.nodeid}")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._test, self._outer = item.nodeid, _outer_names(item)
        self._hypothesis.seed(item, self.reseed(self._test), self.input_index)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """Seeds a shared fixture by its name, so that it doesn't change the inputs of whichever test uses it first."""
        if fixturedef.scope == "function":
            return (yield)
        self.reseed(f"fixture {fixturedef.argname}")
        try:
            return (yield)
        finally:
            self.reseed(self._test)

    def reseed(self, name: str) -> int:
        """Seeds all generators from the run's seed, the input index and `name`. Returns the derived seed."""
        rank = self._rank.suffix(name, takewhile(name.__ne__, self._outer)) if self._rank else ""
        text = f"{self.seed} {self.input_index} {name}{rank}".encode(errors="replace")
        seed = int.from_bytes(hashlib.sha256(text).digest()[:4])
        if self._autotuner:
            self._autotuner.scope = name + (self._rank.label if self._rank else "")
        random.seed(seed)
        self._generators.seed(seed)
        if self._numpy:
            self._numpy.seed(seed)
        if self.device:
            self.device.seed(seed)
        else:
            torch.manual_seed(seed)
        if self._rank:
            self._rank.note_seeded(name)
        return seed


def _outer_names(node: pytest.Collector | pytest.Item) -> list[str]:
    parents = [f"collect {parent.nodeid}" for parent in node.listchain()[:-1]]
    return parents + [f"fixture {name}" for name in getattr(node, "fixturenames", ())]
