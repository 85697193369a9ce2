"""Keeps shared fixtures alive from one replay to the next, as long as they are valid for its input index."""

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
class _CachedFixture:
    """A shared fixture that is still set up."""

    request: SubRequest
    input_index: int
    # Its set-up drew random numbers, so another input index needs it rebuilt.
    is_random: bool = True
    # Operators were taped during its set-up, and a later tape will lack them.
    computed: bool = True
    users: set[str] = field(default_factory=set)


class FixtureCache:
    """Tracks fixtures with a scope wider than a function, and tears them down only when a replay needs that."""

    def __init__(
        self, seed_offsets: SeedOffsets, temp_files: TempFiles, device: str, count_taped_ops: Callable[[], int]
    ) -> None:
        """`count_taped_ops` returns the number of operators on the current tape."""
        self._seed_offsets, self._temp_files = seed_offsets, temp_files
        self._device, self._count_taped_ops = device, count_taped_ops
        self._cached: dict[pytest.FixtureDef[Any], _CachedFixture] = {}
        self._names: dict[str, set[str]] = defaultdict(set)
        # The tests that used a fixture whose teardown failed between replays.
        self.teardown_failures: set[str] = set()

    @property
    def holds_any(self) -> bool:
        return bool(self._cached)

    @property
    def holds_computed(self) -> bool:
        """Whether the set-up of any cached fixture ran operators that only an earlier tape holds."""
        return any(cached.computed for cached in self._cached.values())

    def uses_random_fixture(self, item: pytest.Item) -> bool:
        """Returns whether the test uses a cached fixture that drew random numbers, which each input must rebuild."""
        return any(cached.is_random for cached in self._used_by(item).values())

    def prepare(self, item: pytest.Item) -> pytest.Item:
        """Tears down the fixtures that don't fit this test and input. Returns a `nextitem` that keeps the rest."""
        with self._tearing_down():
            item.session._setupstate.teardown_exact(item)
        for definition, cached in reversed(self._used_by(item).items()):
            if cached.is_random and cached.input_index != self._seed_offsets.input_index:
                with self._tearing_down():
                    definition.finish(cached.request)
        return copy.copy(item)

    def release(self, session: pytest.Session) -> None:
        """Tears down all cached fixtures."""
        with self._tearing_down():
            session._setupstate.teardown_exact(None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: SubRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        cached = self._cached[fixturedef] = _CachedFixture(request, self._seed_offsets.input_index)
        at_teardown = ExitStack()
        at_teardown.callback(self._cached.pop, fixturedef, None)
        fixturedef.addfinalizer(at_teardown.close)
        state, taped_ops = self._random_state(), self._count_taped_ops()
        with self._temp_files.tracking(request.config, at_teardown):
            value = yield
        cached.is_random, cached.computed = self._random_state() != state, self._count_taped_ops() > taped_ops
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        """Notes which fixtures the test used. Those that it requested while running are known only now."""
        self._names[item.nodeid].update(getattr(getattr(item, "_request", None), "fixturenames", ()))
        for cached in self._used_by(item).values():
            cached.users.add(item.nodeid)

    def _used_by(self, item: pytest.Item) -> dict[pytest.FixtureDef[Any], _CachedFixture]:
        names = {*self._names[item.nodeid], *getattr(item, "fixturenames", ())}
        return {definition: cached for definition, cached in self._cached.items() if definition.argname in names}

    @contextmanager
    def _tearing_down(self) -> Iterator[None]:
        """Swallows a teardown error, and notes the tests that used the fixtures which were torn down."""
        before = dict(self._cached)
        try:
            yield
        except (Exception, BaseExceptionGroup, pytest.fail.Exception, pytest.skip.Exception):
            self.teardown_failures.update(
                *(cached.users for gone, cached in before.items() if gone not in self._cached)
            )

    def _random_state(self) -> list[object]:
        """Returns the global generators' states and the count of seeds set, which reveals a private generator."""
        numpy = sys.modules.get("numpy.random")
        states = (module.get_rng_state() for module in {torch, getattr(torch, self._device)} - {torch.cpu})
        with torch._C._DisableTorchDispatch():
            tensors = [state.tolist() for state in states]
        return [self._seed_offsets.seeds_set, random.getstate(), pickle.dumps(numpy and numpy.get_state()), tensors]


def sharing_key(item: pytest.Item) -> str:
    """Returns a key that is equal for tests that share a fixture which another test would tear down.

    The key is empty if the test has no such fixture.
    """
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
