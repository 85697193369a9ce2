"""One asserted comparison, as a run measured it."""

from typing import Literal

from msgspec import Struct

from tolbot.model.against import BaseComparison
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Mode, Tolerance
from tolbot.model.failure_rates import FailureRate
from tolbot.model.scores import Score
from tolbot.model.spans import SourceSpan
from tolbot.model.stats import Count, Stats
from tolbot.model.stored_values import StoredValues
from tolbot.model.suspects import Suspects

CheckKey = tuple[str, str | None, str, str]


class Check(Struct, kw_only=True, omit_defaults=True):
    """One comparison that a test asserts. The iterations of a loop are one check, with the worst one's statistics."""

    name: str
    # The name that it has in an earlier release, or in a process by itself. Entries under that name apply too.
    former: str | None = None
    comparator: str
    file: str
    line: Count
    dtype: str | None
    device: str
    mode: Mode
    passed: bool
    # The tolerance in force, where it came from, and the code's own where an entry replaced it.
    tolerance: Tolerance
    origin: Literal["code", "entry"]
    replaced: Tolerance | None = None
    calls: Count = 1
    # None where the operands could not be subtracted, as with different shapes.
    stats: Stats | None = None
    # Why no tolerance can change this check's outcome: shape, dtype, integers, a bitwise comparison.
    exact: str | None = None
    # False where no entry can apply to it: integers, a hand-written bound, an expected failure.
    governed: bool = True
    # For a hand-written bound: its limit, or the factor in its limit, in words and as a source span.
    bound: str | None = None
    limit: SourceSpan | None = None
    # The number in test code that sets each component of the code's tolerance, where one does.
    numbers: dict[str, SourceSpan] = {}
    # Other numbers that the tolerance may depend on, through arithmetic or a branch. Editing one may change this check.
    leans_on: list[SourceSpan] = []
    # The test throws the result away, so the check cannot fail it.
    discarded: bool = False
    # A hash of each operand, kept for failures and under --twice.
    digests: tuple[str, str] | None = None
    # Set if an operand is typed into test code or loaded from a file.
    stored: StoredValues | None = None
    diagnosis: Diagnosis | None = None
    # Where its NaN or infinity begins, or its difference between two replays. Neither needs a diagnosis.
    suspects: Suspects = []
    against: BaseComparison | None = None
    # Set if it holds a plain number against a constant limit: one for each call. Such a check is never replayed.
    scores: list[Score] = []
    # Under `--seeds`: on how many inputs it fails, and the input that all the above is about. The run's own is 0.
    failure_rate: FailureRate | None = None
    input_index: Count = 0

    @property
    def key(self) -> CheckKey:
        """Returns what identifies the check within its test."""
        return self.name, self.dtype, self.device, self.mode

    @property
    def code_tolerance(self) -> Tolerance:
        """Returns the tolerance that the test's code asks for, whether or not an entry replaced it."""
        return self.replaced or self.tolerance
