"""The `tolbot` command without the default limits on time, which a busy machine can use up.

A budget that the project sets still holds. Time counts against `--timeout` only while a test holds the file `hanging`.
"""

import fcntl
import sys
from contextlib import suppress
from types import SimpleNamespace

from msgspec.structs import replace

from tolbot.__main__ import main
from tolbot.model.setting_values import Settings
from tolbot.run import driver, supervisor

diagnose, now = driver.diagnose, 0


def diagnose_at_leisure(results, base, against, job, settings, *rest):
    budgets = ("diagnose_seconds", "diagnose_test_seconds")
    unset = [name for name in budgets if getattr(settings, name) == getattr(Settings(), name)]
    diagnose(results, base, against, job, replace(settings, **dict.fromkeys(unset, 3600)), *rest)


def clock():
    global now
    with suppress(FileNotFoundError), open("hanging") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            now += 1
    return now


driver.diagnose = diagnose_at_leisure
supervisor._SECONDS_TO_TEAR_DOWN = 600
if "--timeout" in sys.argv:
    supervisor.time = SimpleNamespace(monotonic=clock)
main()
