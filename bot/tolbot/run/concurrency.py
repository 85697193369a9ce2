"""Lets replay processes run side by side, or makes them take turns where they can't, as with a fixed port."""

import time
from collections.abc import Callable

from tolbot.protocol.replays import Replay, ReplayError
from tolbot.run.replayer import Replayer

# Each try costs the other processes a restart, and a test may fail in every replay for a reason of its own.
_TRIES_ALONE = 3


class Concurrency:
    """The replay processes of one diagnosis, and whether they must take turns."""

    def __init__(self, deadline: float, *, takes_turns: bool) -> None:
        # Whether the processes must take turns. It is also set once a replay fails beside others and then works alone.
        self.takes_turns = takes_turns
        self._deadline, self._tries = deadline, _TRIES_ALONE
        self._replayers: list[Replayer] = []

    def add(self, replayer: Replayer) -> Replayer:
        self._replayers.append(replayer)
        return replayer

    def extend(self, deadline: float) -> None:
        """Moves the deadline, for all processes."""
        self._deadline = deadline
        for replayer in self._replayers:
            replayer.deadline = deadline

    def close(self) -> None:
        for replayer in self._replayers:
            replayer.close()

    def must_wait(self, replayer: Replayer) -> bool:
        """Returns whether using `replayer` now would mean stopping another process first."""
        return self.takes_turns and bool(self._others(replayer))

    def answer(self, replayer: Replayer, ask: Callable[[], Replay | ReplayError], checks: int) -> Replay | ReplayError:
        """Returns the result of `ask`, for a test that has this many checks.

        If the test did not get that far, this tries once more with no other process alive.
        """
        if self.takes_turns:
            self._end_others(replayer)
        answer = ask()
        in_time = time.monotonic() < self._deadline
        if not (_stopped_early(replayer, answer, checks) and self._others(replayer) and self._tries and in_time):
            return answer
        self._tries -= 1
        self._end_others(replayer)
        if isinstance(answer, ReplayError):
            replayer.close()
        replayer.release()  # pytest keeps the error of a shared fixture until it is torn down.
        answer = ask()
        self.takes_turns = not _stopped_early(replayer, answer, checks)
        return answer

    def _others(self, replayer: Replayer) -> list[Replayer]:
        return [other for other in self._replayers if other is not replayer and other.was_started]

    def _end_others(self, replayer: Replayer) -> None:
        for other in self._others(replayer):
            other.release()
            other.close()


def _stopped_early(replayer: Replayer, answer: Replay | ReplayError, checks: int) -> bool:
    """Returns whether the process failed before the test began, or the test raised or skipped before its last check."""
    if isinstance(answer, ReplayError):
        return not replayer.entered_the_test
    return (bool(answer.error) or answer.result.outcome == "skipped") and len(answer.result.checks) < max(checks, 1)
