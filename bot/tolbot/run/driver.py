"""Diagnoses the failures of a run, within its budgets."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from tolbot.judge.baseline.loosening import widened_checks
from tolbot.model.equalities import is_untraced_equality
from tolbot.model.results import Results
from tolbot.model.settings import Settings
from tolbot.protocol.job import Job
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError, ReplayRequest, out_of_time
from tolbot.run.against.base_code import BaseCode, TestCode
from tolbot.run.against.investigation import BaseInvestigation
from tolbot.run.against.layout import lay_out
from tolbot.run.against.plan import Plan
from tolbot.run.concurrency import Concurrency
from tolbot.run.investigation import Investigation, Steps
from tolbot.run.priority import worst_first
from tolbot.run.progress import progress
from tolbot.run.replayer import Replayer
from tolbot.run.seeds.investigation import WorstInputs

Case = Investigation | WorstInputs | BaseInvestigation
Pending = tuple[Case, Steps, ReplayRequest]
# Allowed beyond the budget, to start a process that only restores the files that the suite writes.
_SECONDS_TO_RESTART = 60
# Several processes start at once, so each may take longer than the run's own did.
_START_TIME_FACTOR = 3


def diagnose(
    results: Results,
    base: Sequence[Results],
    against: Plan | None,
    job: Job,
    settings: Settings,
    scratch: Path,
    seconds_to_start: float,
    flaky: Sequence[WorstInputs] = (),
) -> None:
    """Adds a diagnosis to each check that fails, or that passes only because its tolerance was widened.

    The checks that fail on other inputs, in `flaky`, come next. It then makes the comparisons with the base's
    code that `against` plans.
    """
    before = {test.id: test for run in base if run.run.target == results.run.target for test in run.on_own_inputs.tests}
    cases = []
    for test in sorted(results.tests, key=lambda test: test.outcome != "failed"):  # Failures get the budget first.
        base_tolerances = widened_checks(test, before.get(test.id), has_base=bool(before))
        differs = test.unrepeatable and any(not check.scores for check in test.checks) and test.outcome != "skipped"
        stopped = test.failure and test.failure.kind == "check" and not test.only_misses_scores
        unequal = test.outcome == "failed" and any(map(is_untraced_equality, test.checks))
        if differs or base_tolerances or stopped or unequal:
            cases.append(Investigation(test, base_tolerances))
    compared = list(against.checks()) if against else []
    against = against if compared else None
    if cases or flaky or compared:
        with progress("Diagnosing") as update:
            tests = [*(case.test.id for case in cases), *(case.test.id for case in flaky), *compared]
            job, total = replace(job, shard=(1, 1), only=list(dict.fromkeys(tests))), len(tests)
            driver = _Driver(job, settings, scratch, seconds_to_start, lambda done: update(min(done, total), total, ""))
            driver.run(cases, flaky, against)


class _Driver:
    """The scheduler that serves each investigation's replay requests from a few pytest processes."""

    def __init__(
        self, job: Job, settings: Settings, scratch: Path, seconds_to_start: float, on_done: Callable[[int], None]
    ) -> None:
        self._job, self._settings, self._scratch, self._on_done = job, settings, scratch, on_done
        self._deadline = time.monotonic() + settings.diagnose_seconds
        self._seconds_to_start = _START_TIME_FACTOR * seconds_to_start + settings.diagnose_test_seconds
        self._done: set[Case] = set()
        # A suite may fix its ranks' port, and then one process's ranks could join another's.
        self._concurrency = Concurrency(self._deadline, takes_turns=job.ranks > 1)
        # Shadow execution disturbs torch.compile for the rest of its process, so sizing uses another.
        self._plain, self._shadow = self._replayer(job), self._replayer(job)
        # For `--against`: a process for each version of the base's code.
        self._bases: dict[int, Replayer] = {}
        self._base_code: BaseCode | None = None
        # Requests whose inputs are made at import, which takes a fresh process. Keyed by (input index, is a shadow).
        self._from_import: dict[tuple[int, bool], list[Pending]] = defaultdict(list)
        # Requests whose shared fixtures make inputs, or whose process must wait its turn. By (stage, input index).
        self._batches: dict[tuple[int, int], list[Pending]] = defaultdict(list)
        # Searches for where a NaN or a difference between runs begins. They wait until every cause is known.
        self._origins: list[Pending] = []

    def run(self, cases: Sequence[Investigation], flaky: Sequence[WorstInputs], against: Plan | None) -> None:
        """Runs every investigation to its end, the worst failures first, and then stops the processes."""
        with closing(self._concurrency):
            alone = self._concurrency.takes_turns
            first = [self._plain, self._shadow][: 1 if alone else 2] if cases or flaky else []
            for replayer in first:
                replayer.start()
            if against and isinstance(against.code, BaseCode):
                self._base_code = against.code
            if self._base_code and not alone:
                self._shadow.start()
                with suppress(ReplayError):
                    self._base(TestCode.MERGED.value).start()
            for replayer in first:
                with suppress(ReplayError):
                    replayer.wait_until_ready()
            for case in worst_first(cases, self._plain.fixture_keys or self._shadow.fixture_keys):
                self._advance(case, case.steps(), None)
            self._serve_batches()
            for other in flaky:
                self._advance(other, other.steps(), None)
            self._serve_batches()
            reimported = [case.test.id for batch in self._from_import.values() for case, _, _ in batch]
            self._serve_from_import(reimported)
            for replayer in (self._shadow, self._plain):
                replayer.release()
            for case in [case for case in cases if case.test.id in self._plain.teardown_suspects]:
                self._advance(case, case.teardown_steps(), None)
            self._serve_batches()
            for waiting, steps, request in self._origins:
                self._advance(waiting, steps, self._answer(waiting, request, self._shadow))
                self._serve_batches()
            if against:
                self._compare(against.investigations())
        if reimported:
            # A module may save its inputs to a file as it is imported, so import it once more with the run's own.
            with closing(self._replayer(replace(self._job, only=reimported))) as last, suppress(ReplayError):
                last.wait_until_ready(_SECONDS_TO_RESTART)

    def _compare(self, cases: Sequence[BaseInvestigation]) -> None:
        """Runs the comparisons with the base's code. They have budgets of their own, so diagnosis can't use them up."""
        self._deadline = time.monotonic() + self._settings.diagnose_seconds
        self._concurrency.extend(self._deadline)
        self._plain.close()
        for case in cases:
            self._advance(case, case.steps(), None)
        self._serve_batches()
        for replayer in (self._shadow, *self._bases.values()):
            replayer.release()

    def _base(self, version: int) -> Replayer:
        """Returns the process for a version of the base's code, which is laid out on first use."""
        assert self._base_code
        if version not in self._bases:
            try:
                self._bases[version] = self._replayer(lay_out(self._base_code, TestCode(version), self._job))
            except OSError as error:
                raise ReplayError(f"the base's files could not be written ({error})") from None
        return self._bases[version]

    def _replayer_for(self, request: ReplayRequest) -> Replayer:
        if request.base is not None:
            return self._base(request.base)
        return self._shadow if request.shadow or request.steps else self._plain

    def _serve_batches(self) -> None:
        """Serves the batched requests, stage by stage, so that those for one input share their fixtures."""
        while self._batches:
            for case, steps, request in self._batches.pop(min(self._batches)):
                self._advance(case, steps, self._answer(case, request, self._replayer_for(request)))

    def _serve_from_import(self, tests: list[str]) -> None:
        """Serves the requests that need a fresh process for each input.

        Starting a process is most of the cost, so the next input's process starts alongside this one's.
        """
        started: dict[int, Replayer] = {}
        while self._from_import:
            input_index, shadow = min(self._from_import)
            batch = self._from_import.pop((input_index, shadow))
            for wanted in {input_index, input_index if shadow else input_index + 1} - started.keys():
                started[wanted] = self._replayer(replace(self._job, input_index=wanted, only=tests))
                if not self._concurrency.takes_turns:
                    started[wanted].start()
            with closing(started.pop(input_index)) as fresh:
                answers = [self._answer(case, request, fresh) for case, _, request in batch]
                fresh.release()
            for (case, steps, _), answer in zip(batch, answers, strict=True):
                self._advance(case, steps, answer)
            self._serve_batches()

    def _replayer(self, job: Job) -> Replayer:
        return self._concurrency.add(Replayer(job, self._scratch, self._deadline, self._seconds_to_start))

    def _advance(self, case: Case, steps: Steps, answer: Replay | ReplayError | None) -> None:
        """Sends `answer` to an investigation, and serves its requests until it ends or one has to be queued."""
        try:
            while True:
                if answer is None:
                    request = next(steps)
                else:
                    request = steps.throw(answer) if isinstance(answer, ReplayError) else steps.send(answer)
                if request.origins:
                    self._origins.append((case, steps, request))
                    return
                if request.from_import:
                    self._from_import[request.input_index, bool(request.shadow)].append((case, steps, request))
                    return
                try:
                    replayer = self._replayer_for(request)
                except ReplayError as error:
                    answer = error
                    continue
                if request.batched or (self._concurrency.must_wait(replayer) and not request.bisect):
                    stage = 3 if request.restores_files else 2 if request.shadow else int(request.input_index == 0)
                    stage = stage if request.base is None else 4 + request.base
                    self._batches[stage, request.input_index].append((case, steps, request))
                    return
                if request.bisect:
                    with closing(self._replayer(replace(self._job, only=[case.test.id]))) as own:
                        answer = self._answer(case, request, own)
                    continue
                answer = self._answer(case, request, replayer)
        except StopIteration:
            self._done.add(case)
            self._on_done(len(self._done))

    def _answer(self, case: Case, request: ReplayRequest, replayer: Replayer) -> Replay | ReplayError:
        """Serves one request within the budgets. An error is returned, not raised."""
        spent = case.seconds

        def ask() -> Replay | ReplayError:
            case.seconds = spent  # A try that another process disturbed doesn't count against the test's budget.
            try:
                return self._replay(case, request, replayer)
            except ReplayError as error:
                return error

        try:
            if not request.restores_files:
                self._time_left(case)
        except OutOfBudgetError as error:
            return error
        return self._concurrency.answer(replayer, ask, len(case.test.checks))

    def _replay(self, case: Case, request: ReplayRequest, replayer: Replayer) -> Replay:
        if request.restores_files:
            replayer.wait_until_ready(_SECONDS_TO_RESTART)
            return replayer.replay(replace(request, seconds=3 * case.test.seconds), "diagnose-test-seconds")
        replayer.wait_until_ready()
        seconds, setting = self._time_left(case)
        began = time.monotonic()
        # Many faults must not use up the time that the other failures need.
        tries_edits = self._deadline - began > self._settings.diagnose_seconds / 2
        try:
            replay = replayer.replay(replace(request, seconds=seconds, tries_edits=tries_edits), setting)
            began = min(began + max(replay.seconds_to_start, 0), time.monotonic())
            return replay
        finally:
            case.seconds += time.monotonic() - began

    def _time_left(self, case: Case) -> tuple[float, str]:
        """Returns the seconds left in the tighter budget, and that setting's name. Raises if none are left."""
        seconds, setting = min(
            (self._deadline - time.monotonic(), "diagnose-seconds"),
            (self._settings.diagnose_test_seconds - case.seconds, "diagnose-test-seconds"),
        )
        if seconds <= 0:
            raise out_of_time(setting)
        return seconds, setting
