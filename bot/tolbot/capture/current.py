"""Holds the active watcher, if there is one, so that the test helpers can find it. It does not import torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tolbot.capture.watcher import WatchedTest, Watcher

watcher: "Watcher | None" = None


def running_test() -> "WatchedTest | None":
    return watcher.test if watcher else None
