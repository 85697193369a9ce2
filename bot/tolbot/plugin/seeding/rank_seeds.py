"""Decides which ranks draw the same random numbers: those that the suite has seeded alike, as under `torchrun`."""

from collections.abc import Iterable

import torch

CONFTEST = "conftest"


class RankSeeds:
    """Remembers the seed that the suite has set on this rank in each conftest file, module and shared fixture.

    Under plain pytest such a seed would hold in the tests that follow. tolbot replaces it, so it must keep its effect.
    """

    def __init__(self, rank: int) -> None:
        self.label = f" on rank {rank}" if rank else ""
        self._own: dict[str, int] = {}
        self._last: tuple[str, int] | None = None

    def suffix(self, name: str, after: Iterable[str]) -> str:
        """Returns what this rank adds to `name` for its seed. `after` names what has run before it, in order."""
        if self._last and (own := torch.initial_seed()) != self._last[1]:
            self._own[self._last[0]] = own
        self._own.pop(name, None)
        seeds = [self._own[earlier] for earlier in (CONFTEST, *after) if earlier in self._own]
        return f" after seed {seeds[-1]}" if seeds else self.label

    def note_seeded(self, name: str) -> None:
        self._last = name, torch.initial_seed()
