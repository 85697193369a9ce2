"""Keeps the fixtures that tests share from one replay to the next, for as long as they fit its input."""

import copy
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from _pytest.fixtures import SubRequest

from tolbot.model.node_id import NodeId
from tolbot.plugin.replay.temp_files import TempFiles
from tolbot.plugin.seeding.seed_offsets import SeedOffsets


@dataclass
class _Kept:
    request: SubRequest
    variant: int
    # Its set-up drew random numbers, so another input needs another one.
    drew: bool = True
    # The shadow recorded operators in its set-up, which a later record lacks.
    computed: bool = True
    users: set[str] = field(default_factory=set)


class FixtureCache:
    def __init__(self, reseeding: SeedOffsets, tidier: TempFiles, device: str, recorded: Callable[[], int]) -> None:
        """`recorded` counts the operators in the shadow's present record."""
        self._reseeding, self._tidier, self._device, self._recorded = reseeding, tidier, device, recorded
        self._kept: dict[pytest.FixtureDef[Any], _Kept] = {}
        self._names: dict[str, set[str]] = defaultdict(set)
        # The tests that used a fixture whose teardown failed between replays.
        self.suspects: set[str] = set()

    @property
    def holds_any(self) -> bool:
        return bool(self._kept)

    @property
    def holds_computed(self) -> bool:
        return any(kept.computed for kept in self._kept.values())

    def redraws(self, item: pytest.Item) -> bool:
        return any(kept.drew for kept in self._used_by(item).values())

    def prepare(self, item: pytest.Item) -> pytest.Item:
        """Tears down what doesn't fit this test and input. Returns a next test that makes pytest keep the rest."""
        with self._tearing_down():
            item.session._setupstate.teardown_exact(item)
        for definition, kept in reversed(self._used_by(item).items()):
            if kept.drew and kept.variant != self._reseeding.variant:
                with self._tearing_down():
                    definition.finish(kept.request)
        return copy.copy(item)

    def release(self, session: pytest.Session) -> None:
        with self._tearing_down():
            session._setupstate.teardown_exact(None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: SubRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        kept = self._kept[fixturedef] = _Kept(request, self._reseeding.variant)
        at_teardown = ExitStack()
        at_teardown.callback(self._kept.pop, fixturedef, None)
        fixturedef.addfinalizer(at_teardown.close)
        state, recorded = self._random_state(), self._recorded()
        with self._tidier.noting(request.config, at_teardown):
            value = yield
        kept.drew, kept.computed = self._random_state() != state, self._recorded() > recorded
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        """Only now are the fixtures known that the test asked for as it ran."""
        self._names[item.nodeid].update(getattr(getattr(item, "_request", None), "fixturenames", ()))
        for kept in self._used_by(item).values():
            kept.users.add(item.nodeid)

    def _used_by(self, item: pytest.Item) -> dict[pytest.FixtureDef[Any], _Kept]:
        names = {*self._names[item.nodeid], *getattr(item, "fixturenames", ())}
        return {definition: kept for definition, kept in self._kept.items() if definition.argname in names}

    @contextmanager
    def _tearing_down(self) -> Iterator[None]:
        before = dict(self._kept)
        try:
            yield
        except (Exception, BaseExceptionGroup, pytest.fail.Exception, pytest.skip.Exception):
            self.suspects.update(*(kept.users for gone, kept in before.items() if gone not in self._kept))

    def _random_state(self) -> list[object]:
        """A generator of the fixture's own shows in the seeds that were set."""
        numpy = sys.modules.get("numpy.random")
        states = (module.get_rng_state() for module in {torch, getattr(torch, self._device)} - {torch.cpu})
        with torch._C._DisableTorchDispatch():
            tensors = [state.tolist() for state in states]
        return [self._reseeding.seeds_set, random.getstate(), pickle.dumps(numpy and numpy.get_state()), tensors]


def sharing_key(item: pytest.Item) -> str:
    """Tests with one key share a fixture that another test would tear down. Empty where there is none."""
    info, spec = getattr(item, "_fixtureinfo", None), getattr(item, "callspec", None)
    indices, parts = spec.indices if spec else {}, []
    for name, (*_, definition) in sorted(info.name2fixturedefs.items()) if info else ():
        if definition.scope == "class" and item.parent:
            parts.append(item.parent.nodeid)
        elif definition.scope in ("module", "package"):
            parts.append(NodeId(item.nodeid).file)
        if definition.scope != "function" and name in indices:
            parts.append(f"{name}={indices[name]}")
    return " ".join(sorted(set(parts)))
