"""What one run of a suite measured."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tolbot.model.checks import Check
from tolbot.model.collection import SuiteCollection
from tolbot.model.entries import Amount, Mode, Scope
from tolbot.model.failure_rates import FailureRate
from tolbot.model.scores import ScoreHistory
from tolbot.model.stats import Count, JsonFloat

Flags = dict[str, bool | int | str | None]
ShardNumber = Annotated[int, Meta(ge=1, le=4096)]
RankCount = Annotated[int, Meta(ge=1, le=4096)]
# Whether a test that draws random numbers also sets a seed.
Draws = Literal["unseeded", "seeded"]


class Failure(Struct, kw_only=True, omit_defaults=True):
    """How a test failed. `check` means that a recorded check stopped it."""

    kind: Literal["check", "exception", "crash", "timeout", "collection"]
    message: str
    # For `check`: a replay went on past each failing check to the end of the test, so all of them are recorded.
    finished: bool = False
    # For `check`: the exception that stopped that replay instead, and `around`.
    then: str | None = None
    # For `exception`: the file and line that raised it.
    raised_at: str | None = None
    # An error of the run itself in set-up, teardown or a subtest, which a replay of the test alone may not meet.
    around: str | None = None
    # Under `--seeds`, for an error that only other inputs cause: the first of them, and how many there are.
    input_index: Count = 0
    rate: FailureRate | None = None

    def add_error(self, error: str) -> None:
        """Records an error in set-up, teardown or a subtest: in `around`, and where earlier releases look for one."""
        self.around = error
        if self.kind == "check":
            self.then = error if not self.then or self.then in error else f"{self.then}\n{error}"
        elif self.message not in error:
            self.message += f"\n{error}"


class Metric(Struct, frozen=True):
    """An end-to-end metric, such as top-1 accuracy, with its baseline."""

    name: str
    value: JsonFloat
    baseline: JsonFloat
    higher_is_better: bool = True

    @property
    def loss(self) -> float:
        """Returns how much worse the value is than the baseline, as a fraction of the baseline."""
        value, baseline = float(self.value), float(self.baseline)
        if not math.isfinite(value) or not math.isfinite(baseline):
            return math.inf
        lost = baseline - value if self.higher_is_better else value - baseline
        if lost <= 0:
            return 0.0
        return lost / abs(baseline) if baseline else math.inf


class TestResult(Struct, kw_only=True, omit_defaults=True):
    """The outcome of one test, with its checks."""

    __test__ = False

    id: str
    # An expected failure counts as skipped. `missing` was collected but never ran.
    outcome: Literal["passed", "failed", "skipped", "missing"]
    # What a positional id, such as `[dtype0]`, stands for.
    parameters: str | None = None
    # The file that holds `line`, where the id names another, as for an inherited test.
    file: str | None = None
    line: Count | None = None
    seconds: Amount = 0.0
    checks: list[Check] = []
    failure: Failure | None = None
    # How two identical runs differed, under --twice.
    unrepeatable: str | None = None
    # Operators that ran without a deterministic implementation.
    nondeterministic_ops: list[str] = []
    # Flags that differed from the run's while a check ran.
    flags: Flags = {}
    metrics: list[Metric] = []
    # The rest is for `--seeds`: whether it draws random numbers, and on how many inputs it was tried.
    draws: Draws | None = None
    inputs: Count = 1
    # Why other inputs say nothing of it, or of some of its checks: what it expects depends on its seed, or its outcome
    # on state that a run leaves behind.
    kept_input: Literal["seed", "state"] | None = None
    # Set if it fails on other inputs: the result that it has without `--seeds`.
    own_input: "TestResult | None" = None

    @property
    def only_misses_scores(self) -> bool:
        """Whether checks fail, and all of those are scores."""
        failing = [check for check in self.checks if not (check.passed or check.discarded)]
        return bool(failing) and all(check.scores for check in failing)


class Machine(Struct, kw_only=True, omit_defaults=True):
    """The device and the software versions of a run."""

    device: str
    # As entries spell it: "a100", "h100", "ascend910b1". For a CPU, its architecture.
    chip: str
    # As the vendor spells it.
    name: str
    torch: str
    driver: str | None = None
    cuda: str | None = None
    cann: str | None = None
    # The backend flags, read back after they were set.
    flags: Flags = {}


class Run(Struct, kw_only=True):
    """How and where a run was started."""

    target: str
    mode: Mode
    seed: int = 0
    shard: tuple[ShardNumber, ShardNumber] = (1, 1)
    # How many ranks ran each test, as under `torchrun`.
    ranks: RankCount = 1
    twice: bool = False
    # How many inputs each test is tried on, or else the one other input to try.
    seeds: int | None = None
    input_index: int | None = None
    commit: str | None = None
    args: list[str] = []
    # The path from the project's root to pytest's, which holds the `tolerances.json` in force. Usually empty.
    root: str = ""
    # None where the run ended before a device was found.
    machine: Machine | None = None

    def __post_init__(self) -> None:
        if self.shard[0] > self.shard[1]:
            raise ValueError(f"shard {self.shard[0]}/{self.shard[1]} does not exist")

    @property
    def other_inputs(self) -> Sequence[int]:
        """The inputs that tests are tried on besides their own, which is 0."""
        return [self.input_index] if self.input_index else range(1, self.seeds or 1)


class Results(Struct, kw_only=True):
    """The content of a results file: one run of one shard on one target."""

    tolbot_results: Literal[1] = 1
    # False until the run has ended normally. Incomplete results never pass.
    complete: bool
    # Why nothing, or not everything, could be measured.
    problem: str | None = None
    run: Run
    # None where the run ended before pytest had collected, or its release did not record this.
    collection: SuiteCollection | None = None
    # The values that the target's scores had before this run. Each shard carries them all, in case another is lost.
    history: list[ScoreHistory] = []
    tests: list[TestResult]

    @property
    def on_own_inputs(self) -> "Results":
        """These results as a run without `--seeds` gives them. Only so do they compare with another commit's."""
        return replace(self, tests=[test.own_input or test for test in self.tests]) if self.run.other_inputs else self

    def scope(self, test: TestResult, check: Check | None = None) -> Scope:
        """Returns the scope that entries are matched against, for a check or for a whole test."""
        machine = self.run.machine
        device, chip = (machine.device, machine.chip) if machine else (None, None)
        if check is None:
            return Scope(test.id, None, None, device, chip, self.run.mode)
        chip = chip if check.device == device else None
        return Scope(test.id, check.name, check.dtype, check.device, chip, check.mode, check.former)
