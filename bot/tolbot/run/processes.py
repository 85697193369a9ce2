"""Child processes that end with tolbot, however it ends, and take their own children with them."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# The guard's stdin closes when tolbot closes it or dies. The guard then kills the process group that it leads.
_GUARD = "import os; os.read(0, 1); os.killpg(os.getpid(), 9)"


class GuardedProcess(subprocess.Popen[bytes]):
    """A child in a process group of its own, with a guard that kills the group even if tolbot gets SIGKILL."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._guard = None
        if os.name == "posix":
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            guard = [sys.executable, "-I", "-S", "-c", _GUARD]
            self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0, **quiet)
            options["process_group"] = self._guard.pid
        super().__init__(command, **options)

    def interrupt(self, seconds: float) -> None:
        """Sends SIGINT, as Ctrl-C does, and waits up to `seconds` for pytest to tear its fixtures down."""
        if self._guard and self.poll() is None:
            self.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.wait(seconds)

    def kill(self) -> None:
        """Ends the whole group: pytest, its workers, and whatever the tests started."""
        super().kill()
        if self._guard and self._guard.returncode is None:
            # The guard may be dead, but until it is waited for, its id names no other group.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
