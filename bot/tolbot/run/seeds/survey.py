"""Tries one test on other inputs, as a generator that yields the replays it needs and does no I/O itself."""

import math
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from statistics import median

from msgspec.structs import replace

from tolbot.model.checks import Check, CheckKey
from tolbot.model.equalities import is_untraced_equality
from tolbot.model.failure_rates import FailureRate
from tolbot.model.results import Failure, TestResult
from tolbot.numerics.thresholds import PINNED_ERROR_RATIO, PINNED_INPUTS
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError
from tolbot.protocol.trials import TrialRequest
from tolbot.run.sampling import Sample

# Each crash costs a new process.
_MAX_CRASHES = 3


@dataclass
class Trial:
    """What a test did on one input."""

    input_index: int
    # Whether it reached its end, and so would have shown a check that is only seen when it fails.
    finished: bool = False
    checks: dict[CheckKey, Check] = field(default_factory=dict)
    samples: dict[CheckKey, Sample] = field(default_factory=dict)
    # An exception that no check explains, a crash or a timeout.
    error: Failure | None = None

    @classmethod
    def of(cls, replay: Replay, input_index: int) -> "Trial":
        result = replay.result
        checks = {check.key: check for check in result.checks}
        samples = {key: sample for key in checks if (sample := Sample.of(replay, key, input_index))}
        trial = cls(input_index, result.outcome == "passed", checks, samples)
        # Such a check raises the error itself, or the code after it can't be expected to work.
        stopped = any(_fails(c) and (c.stats is None or is_untraced_equality(c)) for c in result.checks)
        if replay.error and result.failure and not stopped:
            trial.error = Failure(kind="exception", message=replay.error, raised_at=result.failure.raised_at)
        return trial

    def fails(self, key: CheckKey) -> bool:
        return key in self.checks and _fails(self.checks[key])

    @property
    def raised(self) -> bool:
        return self.error is not None and self.error.kind == "exception"

    @property
    def outcome(self) -> tuple[object, ...]:
        return {key: check.digests for key, check in self.checks.items() if _fails(check)}, self.error is None


class Survey:
    """The trial of one test on other inputs. It finds the failures that the input, and nothing else, brings about."""

    def __init__(self, test: TestResult, input_indices: Sequence[int]) -> None:
        self.test, self.input_indices = test, input_indices
        # The trials to count, the test's own input first. Empty unless the test fails on some input.
        self.trials: list[Trial] = []
        # The checks that fail on other inputs, and the trials that end in an error.
        self.failing: list[CheckKey] = []
        self.errors: list[Trial] = []
        # The checks that keep their own input.
        self.kept = {check.key for check in test.checks if _keeps_its_input(check, test)}
        self._measures = test.outcome == "failed"
        self._fresh_fixtures = self._batched = self._compared_fixtures = False
        self._crashes = 0

    @property
    def is_needed(self) -> bool:
        """Whether other inputs could show anything. A test that fails by no check is reported as it is."""
        test = self.test
        if not test.draws or test.unrepeatable:
            return False
        if test.outcome == "passed":
            return not self._keeps_all(test.checks)
        stopped = test.outcome == "failed" and any(map(_fails, test.checks))
        return stopped and not (self._keeps_all(test.checks) and any(check.scores for check in test.checks))

    def _keeps_all(self, checks: Collection[Check]) -> bool:
        return bool(checks) and all(check.key in self.kept for check in checks)

    def steps(self) -> Generator[TrialRequest, Replay, None]:
        """Yields each request. The caller sends its `Replay` back, or throws its `ReplayError` in."""
        # The failure may hide checks, and only a replay shows whether an `==` holds stored values.
        if self.test.outcome == "failed" and self._keeps_all((yield from self._try(0)).checks.values()):
            return
        others = yield from self._try_each(self.input_indices)
        self._batched = False
        # A few inputs can't show that expected values depend on the seed. These are not counted.
        more: list[Trial] = []
        for input_index in islice(count(max(self.input_indices) + 1), max(PINNED_INPUTS - len(others), 0)):
            if not (self._pinned_checks([*others, *more]) or self._is_error_pinned([*others, *more])):
                break
            more += yield from self._try_each([input_index])
        pinned, error_is_pinned = self._pinned_checks([*others, *more]), self._is_error_pinned([*others, *more])
        self.kept |= pinned
        errors = [trial for trial in others if trial.error and not (error_is_pinned and trial.raised)]
        for key in self._failing_in(others):
            if (yield from self._is_caught(key, next(trial for trial in others if trial.fails(key)))):
                self.kept.add(key)
        # This also leaves the files that the test writes as its own input gives them.
        own = yield from self._try(0)
        if not self._is_as_in_the_run(own):
            self.test.kept_input = "state"
            return
        self.test.inputs, self.test.kept_input = 1 + len(others), "seed" if pinned or error_is_pinned else None
        self.failing, self.errors = self._failing_in(others), [] if own.error else errors
        if self.failing or self.errors or self.test.outcome == "failed":
            self.trials = [own, *others]

    def rate_of(self, key: CheckKey) -> FailureRate:
        trials = [trial for trial in self.trials if key in trial.checks or trial.finished]
        return FailureRate(sum(trial.fails(key) for trial in trials), len(trials))

    def _try_each(self, input_indices: Iterable[int]) -> Generator[TrialRequest, Replay, list[Trial]]:
        trials = []
        for input_index in input_indices:
            if self._crashes >= _MAX_CRASHES:
                break
            trials.append((yield from self._try(input_index)))
        return trials

    def _request(self, input_index: int) -> TrialRequest:
        return TrialRequest(
            test=self.test.id,
            input_index=input_index,
            names=[check.name for check in self.test.checks if check.former],
            measures=self._measures,
            fresh_fixtures=self._fresh_fixtures,
            batched=self._batched,
        )

    def _try(self, input_index: int) -> Generator[TrialRequest, Replay, Trial]:
        """Tries one input. A crash counts only if it happens again in a new process."""
        for _ in range(2):
            try:
                return (yield from self._run(input_index))
            except OutOfBudgetError:
                self._crashes = _MAX_CRASHES
                message = "The test was stopped at its time limit. `timeout` in [tool.tolbot] sets it."
                return Trial(input_index, error=Failure(kind="timeout", message=message))
            except ReplayError as error:
                crash = Failure(kind="crash", message=f"The test crashed: {error}.")
        self._crashes += 1
        return Trial(input_index, error=crash)

    def _run(self, input_index: int) -> Generator[TrialRequest, Replay, Trial]:
        """Runs one input. The first to fail is run again: in full, and with fixtures that no other run has changed."""
        replay = yield self._request(input_index)
        self._batched = replay.redraws_fixtures and input_index > 0
        trial = Trial.of(replay, input_index)
        self.kept.update(key for key, check in trial.checks.items() if check.stored or check.scores)
        failing = self._failing_in([trial])
        doubtful = replay.reused_fixtures and not self._compared_fixtures
        if (failing and not self._measures) or ((failing or trial.error) and doubtful):
            self._measures |= bool(failing)
            again = replace(self._request(input_index), fresh_fixtures=self._fresh_fixtures or doubtful, batched=False)
            first, trial = trial, Trial.of((yield again), input_index)
            self._compared_fixtures |= doubtful
            self._fresh_fixtures |= doubtful and first.outcome != trial.outcome
            if not (doubtful or self._failing_in([trial])):
                return first  # Nothing was changed, so the failure comes and goes, as a race does.
        return trial

    def _failing_in(self, trials: Iterable[Trial]) -> list[CheckKey]:
        failing = (key for trial in trials for key in trial.checks if trial.fails(key))
        return [key for key in dict.fromkeys(failing) if key not in self.kept]

    def _is_caught(self, key: CheckKey, trial: Trial) -> Generator[TrialRequest, Replay, bool]:
        """Returns whether the test passes although the check fails, as under a decorator that tries again."""
        if self.test.outcome == "failed" and any(c.key == key and _fails(c) for c in self.test.checks):
            return False
        try:
            replay = yield replace(self._request(trial.input_index), raises=True)
        except ReplayError:
            return False
        return replay.result.outcome != "failed" and Trial.of(replay, trial.input_index).fails(key)

    def _is_as_in_the_run(self, own: Trial) -> bool:
        """Returns whether the own input has the outcome that it had in the run. If not, running the test changes it."""
        if self.test.outcome == "passed":
            return own.finished and not self._failing_in([own])
        checks = (check for check in self.test.checks if check.key not in self.kept)
        return bool(own.checks) and all(own.fails(check.key) == _fails(check) for check in checks)

    def _pinned_checks(self, others: Sequence[Trial]) -> set[CheckKey]:
        """Returns the checks whose expected values depend on the seed that the test sets, by what they do elsewhere.

        They are far off on all other inputs, or on most while one operand stays the same.
        """
        own, pinned = {check.key: _error(check) for check in self.test.checks}, set()
        for key in self._failing_in(others) if self.test.draws == "seeded" else ():
            failing = [trial.checks[key] for trial in others if trial.fails(key)]
            tried = sum(key in trial.checks or trial.finished for trial in others)
            # Passing inputs count too: a bug may give one value, such as zeros, wherever it shows.
            digests = [trial.checks[key].digests for trial in others if trial.fails(key) or key in trial.samples]
            one_sided = any(len({pair and pair[side] for pair in digests}) == 1 for side in (0, 1))
            # The own input is no yardstick if it is far off too.
            size = (failing[0].stats and failing[0].stats.expected_rms) or math.inf
            far_off = median(map(_error, failing)) > min(
                PINNED_ERROR_RATIO * own.get(key, 0.0), size / PINNED_ERROR_RATIO if one_sided else math.inf
            )
            if far_off and (2 * len(failing) > tried if one_sided else len(failing) == tried):
                pinned.add(key)
        return pinned

    def _is_error_pinned(self, others: Sequence[Trial]) -> bool:
        """Returns whether a test that sets its seed raises on most others, as an `assert` on a drawn value does."""
        return self.test.draws == "seeded" and 2 * sum(trial.raised for trial in others) > len(others)


def _fails(check: Check) -> bool:
    return not (check.passed or _is_discarded(check))


def _is_discarded(check: Check) -> bool:
    return check.discarded and not is_untraced_equality(check)


def _error(check: Check) -> float:
    return check.stats.max_abs if check.stats else float(not check.passed)


def _keeps_its_input(check: Check, test: TestResult) -> bool:
    """Returns whether a check holds stored values or a score, or the test doesn't depend on its outcome."""
    return bool(check.stored or check.scores or _is_discarded(check) or (test.outcome == "passed" and not check.passed))
