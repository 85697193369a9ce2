"""The requests and answers that pass between `tolbot run` and a replay process."""

from typing import NamedTuple

from msgspec import Struct

from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.model.suspects import Suspect
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.protocol.steps import StepsAnswer, StepsRequest
from tolbot.protocol.verdict import Verdict, because

# For each check, a hash of each operand over all its calls. They show whether two replays saw the same bits.
OperandHashes = dict[CheckKey, tuple[str, str]]


class ReplayRequest(Struct, kw_only=True):
    """A request to run one test once more."""

    test: str
    # Which inputs to draw. The run's own are 0.
    input_index: int = 0
    # The input index also applies to inputs made at import, which takes a fresh process.
    from_import: bool = False
    # Shared fixtures are built for this replay alone, and not cached between replays.
    fresh_fixtures: bool = False
    # It can wait for other tests' requests for the same input index, so that they build their fixtures once.
    batched: bool = False
    overrides: dict[CheckKey, Tolerance] = {}
    # Also summarise how large the differences are, and where the mismatched elements lie.
    pictures: bool = False
    # Check names that were changed to avoid a clash, and that a process would not arrive at by itself.
    names: list[str] = []
    # The checks to shadow, each with the hashes that its operands must have.
    shadow: OperandHashes = {}
    # Those checks' statistics, to compare by if autotuning gives this process other bits.
    measured: dict[CheckKey, Check] = {}
    # The checks whose origin to look for, each with its number of non-finite mismatches. For one that has none, the
    # origin is that of the difference between two replays.
    origins: dict[CheckKey, int] = {}
    # The failing checks for which to look for a compiler fallback.
    bisect: list[CheckKey] = []
    # Summarise the float64 steps behind some checks, for `--against`.
    steps: StepsRequest | None = None
    # Which copy of the base's code to run. None is the change's own code.
    base: int | None = None
    # The replay only restores the files that the test writes to what its own input gives. No budget stops it.
    restores_files: bool = False
    # The time that the replay may take.
    seconds: float = 0.0
    # Whether there is time to search for a repair, which is the costly part of finding a fault's line.
    tries_edits: bool = True


class Release(Struct):
    """A request to tear the cached fixtures down. The answer lists the tests that used one whose teardown failed."""


class Entered(Struct):
    """A notice, sent ahead of a replay's answer, that the test's set-up is done."""


class Fallback(NamedTuple):
    """Operators or kernels that, run eagerly, made these checks pass in a rerun."""

    fixed_checks: list[CheckKey]
    names: list[str]
    # For the message: what is at fault, and what to run before compiling.
    fault: str
    setting: str


class Replay(Struct, kw_only=True):
    """The result of one replay."""

    result: TestResult
    # The exception that ended the test, if it got past its checks to one.
    error: str | None
    operand_hashes: OperandHashes
    required: dict[CheckKey, RequiredTolerance]
    verdicts: dict[CheckKey, Verdict] = {}
    steps: StepsAnswer | None = None
    suspects: dict[CheckKey, list[Suspect]] = {}
    # Whether the test ran code that Inductor made.
    compiled: bool = False
    fallback: Fallback | None = None
    # Whether fixtures cached by an earlier replay were reused.
    reused_fixtures: bool = False
    # Whether the test uses a shared fixture that draws random numbers, and so is rebuilt for each input.
    redraws_fixtures: bool = False
    # The hashes of each child process's checks. In the run, the first rank to fail may have ended the others.
    child_hashes: set[tuple[str, str]] = set()
    # How long the slowest child process took to start. That doesn't count against the test's budget.
    seconds_to_start: float = 0.0
    # The device no longer works in that process.
    device_lost: bool = False


class ReplayError(Exception):
    """A replay gave no result. The message completes "The cause is unverified:"."""

    reason = Reason.REPLAY_FAILED

    @property
    def verdict(self) -> Verdict:
        return because(self.reason, str(self))


class OutOfBudgetError(ReplayError):
    """A replay gave no result because a time budget ran out."""

    reason = Reason.OUT_OF_TIME


def out_of_time(setting: str) -> OutOfBudgetError:
    return OutOfBudgetError(f"diagnosis ran out of time (`{setting}`)")
