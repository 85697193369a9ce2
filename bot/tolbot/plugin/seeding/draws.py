"""Finds out which tests draw random numbers, so that `--seeds` runs no other test again."""

import functools
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch

from tolbot.model.results import Draws
from tolbot.plugin.seeding.seed_offsets import SeedOffsets
from tolbot.plugin.seeding.seeds import Seeder
from tolbot.protocol.job import Job
from tolbot.tensors.internals.modes import unobserved


class DrawTracker(Seeder):
    """A seeder that notes, for each test and shared fixture, whether it draws random numbers and sets a seed.

    A draw is a change of a global generator's state that no seeding explains. Seeding a private one counts as a draw.
    """

    def __init__(self, job: Job) -> None:
        self._draws: set[str] = set()
        self._seeds: set[str] = set()
        self._fixtures: list[str] = []
        self._name, self._state, self._seeding = "", list[object](), False
        SeedOffsets(0, self._setting_seed)
        torch.set_rng_state = torch.random.set_rng_state = self._restoring(torch.set_rng_state)
        super().__init__(job.seed, job)

    def note_child(self) -> None:
        """Notes that the running test starts a process, which may do either."""
        self._draws.add(self._name)
        self._seeds.add(self._name)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        """Notes the test's fixtures. Those that it requested while running are known only now."""
        self._fixtures = list(getattr(getattr(item, "_request", None), "fixturenames", ()))

    def draws_of(self, item: pytest.Item) -> Draws | None:
        """Returns what the test that has just ended did, with its fixtures. None if it drew nothing."""
        self._note_draws()
        names = {item.nodeid, *(f"fixture {name}" for name in self._fixtures)}
        if names.isdisjoint(self._draws) and not hasattr(getattr(item, "function", None), "hypothesis"):
            return None
        return "unseeded" if names.isdisjoint(self._seeds) else "seeded"

    def reseed(self, name: str) -> int:
        with self._setting_state():
            self._name = name
            return super().reseed(name)

    @contextmanager
    def _setting_seed(self, private: bool) -> Iterator[None]:
        if not self._seeding:
            self._seeds.add(self._name)
            self._draws.update([self._name] * private)
        with self._setting_state():
            yield

    def _restoring(self, original: Callable[..., Any]) -> Any:
        """Wraps `torch.set_rng_state`, with which `fork_rng` would hide the draws inside it."""

        @functools.wraps(original)
        def set_rng_state(*args: Any, **kwargs: Any) -> Any:
            with self._setting_state():
                return original(*args, **kwargs)

        return set_rng_state

    @contextmanager
    def _setting_state(self) -> Iterator[None]:
        if self._seeding:
            yield
            return
        self._note_draws()
        self._seeding = True
        try:
            yield
        finally:
            self._state, self._seeding = self._read_state(), False

    def _note_draws(self) -> None:
        if self._name and self._name not in self._draws and self._read_state() != self._state:
            self._draws.add(self._name)

    def _read_state(self) -> list[object]:
        """Returns the states of the global generators. It doesn't initialise a device, which would break a fork."""
        accelerator = getattr(torch, self.device.name) if self.device and self.device.name != "cpu" else None
        modules = [torch, *([accelerator] if accelerator and accelerator.is_initialized() else [])]
        with unobserved():
            tensors = [module.get_rng_state().tolist() for module in modules]
        return [random.getstate(), pickle.dumps(self._numpy and self._numpy.get_state()), tensors]
