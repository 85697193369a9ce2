"""What passes between `tolbot run` and a replay process."""

from typing import NamedTuple

from msgspec import Struct

from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.protocol.verdict import Verdict, because

OperandHashes = dict[CheckKey, tuple[str, str]]


class ReplayRequest(Struct, kw_only=True):
    test: str
    # Which inputs to draw. The run's own are 0.
    input_index: int = 0
    # The variant applies from the first import on, which takes a process of its own.
    from_import: bool = False
    # The fixtures that tests share are built for this replay alone, not kept from one to the next.
    alone: bool = False
    # It can wait for other tests' requests for the same variant, so that they build their fixtures once.
    batched: bool = False
    overrides: dict[CheckKey, Tolerance] = {}
    pictures: bool = False
    # The checks' names that differ from those which a process would give them by itself.
    names: list[str] = []
    # The checks to shadow, each with the hashes that its operands must have.
    shadow: OperandHashes = {}
    # Their figures, for a process whose autotuning gives other bits.
    measured: dict[CheckKey, Check] = {}
    # The failing checks for which to look for a compiler fallback.
    bisect: list[CheckKey] = []
    # Made only so that the files which the test writes hold its own input's data again. No budget stops it.
    restores: bool = False
    seconds: float = 0.0


class Release(Struct):
    """Asks to tear the kept fixtures down. The answer lists the tests that used one whose teardown ever failed."""


class Entered(Struct):
    """Comes ahead of a replay's answer, once the test is set up."""


class Fallback(NamedTuple):
    """Operators or kernels that, run eagerly, made these checks pass in a rerun."""

    mends: list[CheckKey]
    names: list[str]
    # In words: what is at fault, and what to run before compiling.
    fault: str
    setting: str


class Replay(Struct, kw_only=True):
    result: TestResult
    # The exception that ended the test, if it got past its checks to one.
    error: str | None
    operand_hashes: OperandHashes
    required: dict[CheckKey, RequiredTolerance]
    verdicts: dict[CheckKey, Verdict] = {}
    # Whether the test ran code that Inductor made.
    compiled: bool = False
    fallback: Fallback | None = None
    # Whether fixtures of an earlier replay stood, and whether this test shares one that each input builds anew.
    reused: bool = False
    redraws: bool = False
    # The hashes of each child process's checks. In the run, the first rank to fail may have ended the others.
    of_children: set[tuple[str, str]] = set()
    # The device no longer works in that process.
    device_lost: bool = False


class ReplayError(Exception):
    """A replay gave no result. The message completes "The cause is unverified:"."""

    reason = Reason.REPLAY_FAILED

    @property
    def verdict(self) -> Verdict:
        return because(self.reason, str(self))


class OutOfBudgetError(ReplayError):
    reason = Reason.OUT_OF_TIME


def out_of_time(setting: str) -> OutOfBudgetError:
    return OutOfBudgetError(f"diagnosis ran out of time (`{setting}`)")
