"""Asks why a test's tokens, indices or codes differ."""

from collections.abc import Generator

from tolbot.model.results import TestResult
from tolbot.protocol.replays import Replay, ReplayRequest


def seek_ties(test: TestResult, names: list[str]) -> Generator[ReplayRequest, Replay, None]:
    yield from ()
