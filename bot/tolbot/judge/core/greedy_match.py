"""Pairs the items of two lists by a series of keys."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

_Item = TypeVar("_Item")


def match_greedily(
    new: Mapping[int, _Item], old: Mapping[int, _Item], keys: Iterable[Callable[[_Item], Hashable]]
) -> dict[int, int]:
    """Returns the index in `old` for each index in `new` that finds a partner.

    Each key in turn pairs, in order, those items that are still free and have equal values of it.
    """
    pairs: dict[int, int] = {}
    for key in keys:
        if len(pairs) == min(len(new), len(old)):
            break
        taken = set(pairs.values())
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, item in old.items():
            if index not in taken:
                free[key(item)].append(index)
        for index, item in new.items():
            if index not in pairs and (alike := free.get(key(item))):
                pairs[index] = alike.popleft()
    return pairs
