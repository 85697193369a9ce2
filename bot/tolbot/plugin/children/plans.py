"""The instructions that a child process receives, and the report that it sends back."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from tolbot.capture.recorder import Recorder
from tolbot.capture.unique_names import NameSite
from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.results import Metric
from tolbot.model.setting_values import Settings
from tolbot.numerics.criteria import RequiredTolerance
from tolbot.protocol.job import Job
from tolbot.protocol.replays import OperandHashes, ReplayRequest
from tolbot.protocol.verdict import Verdict


@dataclass(kw_only=True)
class ChildPlan:
    """Everything that a child process needs to watch its checks as part of the test that started it."""

    # Children that run at the same time share a folder. It is removed once they or the test have ended.
    folder: Path
    number: int
    root: Path
    settings: Settings
    device: str
    test: str
    # The test function's code, marshalled, and the file that it was collected from.
    code: bytes
    file: str
    parameters: str | None
    expects_failure: bool
    entries: list[Entry]
    overrides: dict[CheckKey, Tolerance]
    names: list[str]
    # The rest is for `tolbot run`. Under plain pytest a child only applies entries.
    job: Job | None = None
    recorder: Recorder | None = None
    request: ReplayRequest | None = None
    shadowed: bool = False
    made_at: float = field(default_factory=time.monotonic)

    @property
    def report_file(self) -> Path:
        return self.folder / f"{self.number}.report"

    @property
    def running_file(self) -> Path:
        return self.folder / f"{self.number}.running"


@dataclass
class ChildReport:
    """The checks of one child process, with their required tolerances and verdicts in a replay."""

    checks: list[Check]
    operand_hashes: OperandHashes
    metrics: list[Metric]
    places: dict[str, NameSite] = field(default_factory=dict)
    required: dict[CheckKey, RequiredTolerance] = field(default_factory=dict)
    verdicts: dict[CheckKey, Verdict] = field(default_factory=dict)
    seconds_to_start: float = 0.0
