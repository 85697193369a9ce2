"""How the test helpers find the session that watches them, if there is one. Imports no torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tolbot.capture.watcher import WatchedTest, Watcher

watcher: "Watcher | None" = None


def running_test() -> "WatchedTest | None":
    return watcher.test if watcher else None
