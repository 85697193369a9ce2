"""Asks where a test's NaNs and infinities begin, and its differences from one run to the next."""

from collections.abc import Generator
from contextlib import suppress

from tolbot.model.checks import Check
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.protocol.replays import Replay, ReplayError, ReplayRequest


def seek_origins(test: TestResult, names: list[str]) -> Generator[ReplayRequest, Replay, None]:
    """Leaves suspects on the checks that are non-finite or don't repeat. A search that fails changes nothing."""
    wanted = {
        check.key: _nonfinite(check)
        for check in test.checks
        if not check.discarded and (_nonfinite(check) or test.unrepeatable or _is_unrepeatable(check))
    }
    if wanted:
        with suppress(ReplayError):
            replay = yield ReplayRequest(test=test.id, origins=wanted, fresh_fixtures=True, names=names)
            for check in test.checks:
                check.suspects = replay.suspects.get(check.key, [])


def _nonfinite(check: Check) -> int:
    return check.stats.nonfinite if check.stats and not check.passed else 0


def _is_unrepeatable(check: Check) -> bool:
    return check.diagnosis is not None and Reason.UNREPEATABLE in check.diagnosis.reasons
