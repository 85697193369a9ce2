"""Diagnoses the failures of a run, within its budgets."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from tolbot.judge.baseline.loosening import widened
from tolbot.model.results import Results
from tolbot.model.settings import Settings
from tolbot.protocol.job import Job
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError, ReplayRequest, out_of_time
from tolbot.run.concurrency import Concurrency
from tolbot.run.investigation import Investigation, Steps
from tolbot.run.priority import worst_first
from tolbot.run.progress import progress
from tolbot.run.replayer import Replayer

Waiting = tuple[Investigation, Steps, ReplayRequest]
# Past the budget, for a process that only puts the suite's files back.
_SECONDS_TO_RESTART = 60
# Several processes start at once, so each may take longer than the run's own did.
_SLOWER_TO_START = 3


def diagnose(
    results: Results, base: Sequence[Results], job: Job, settings: Settings, scratch: Path, seconds_to_start: float
) -> None:
    """Puts a diagnosis on each check that fails, or that passes only because its tolerance was widened."""
    before = {test.id: test for run in base if run.run.target == results.run.target for test in run.tests}
    cases = []
    for test in sorted(results.tests, key=lambda test: test.outcome != "failed"):  # Failures get the budget first.
        bumped = widened(test, before.get(test.id), has_base=bool(before))
        if not test.unrepeatable and (bumped or (test.failure and test.failure.kind == "check")):
            cases.append(Investigation(test, bumped))
    if cases:
        with progress("Diagnosing") as update:
            job = replace(job, shard=(1, 1), only=[case.test.id for case in cases])
            _Driver(job, settings, scratch, seconds_to_start, lambda done: update(done, len(cases), "")).run(cases)


class _Driver:
    def __init__(
        self, job: Job, settings: Settings, scratch: Path, seconds_to_start: float, on_done: Callable[[int], None]
    ) -> None:
        self._job, self._settings, self._scratch, self._on_done = job, settings, scratch, on_done
        self._deadline = time.monotonic() + settings.diagnose_seconds
        self._seconds_to_start = _SLOWER_TO_START * seconds_to_start + settings.diagnose_test_seconds
        self._done: set[Investigation] = set()
        self._turns = Concurrency(self._deadline)
        # The shadow disturbs torch.compile for good, so nothing is sized in its process.
        self._plain, self._shadow = self._replayer(job), self._replayer(job)
        # Those that need their inputs drawn from the first import on, by variant and kind of process.
        self._waiting: dict[tuple[int, bool], list[Waiting]] = defaultdict(list)
        # Those whose shared fixtures make inputs, or whose process must wait its turn, by stage and variant.
        self._batches: dict[tuple[int, int], list[Waiting]] = defaultdict(list)

    def run(self, cases: Sequence[Investigation]) -> None:
        with closing(self._turns):
            for replayer in (self._plain, self._shadow):
                replayer.start()
            for replayer in (self._plain, self._shadow):
                with suppress(ReplayError):
                    replayer.wait_until_ready()
            for case in worst_first(cases, self._plain.sharing or self._shadow.sharing):
                self._advance(case, case.steps(), None)
            self._serve_batches()
            imported_others = [case.test.id for batch in self._waiting.values() for case, _, _ in batch]
            self._serve_waiting(imported_others)
            for replayer in (self._shadow, self._plain):
                replayer.release()
            for case in [case for case in cases if case.test.id in self._plain.suspects]:
                self._advance(case, case.teardown_steps(), None)
            self._serve_batches()
        if imported_others:
            # A module may save its inputs as it is imported.
            with closing(self._replayer(replace(self._job, only=imported_others))) as last, suppress(ReplayError):
                last.wait_until_ready(_SECONDS_TO_RESTART)

    def _serve_batches(self) -> None:
        while self._batches:
            for case, steps, request in self._batches.pop(min(self._batches)):
                self._advance(case, steps, self._answer(case, request, self._shadow if request.shadow else self._plain))

    def _serve_waiting(self, tests: list[str]) -> None:
        """Starting a process is most of the cost, so the next variant's starts while this one's does."""
        started: dict[int, Replayer] = {}
        while self._waiting:
            variant, shadow = min(self._waiting)
            batch = self._waiting.pop((variant, shadow))
            for wanted in {variant, variant if shadow else variant + 1} - started.keys():
                started[wanted] = self._replayer(replace(self._job, input_index=wanted, only=tests))
                if not self._turns.needed:
                    started[wanted].start()
            with closing(started.pop(variant)) as fresh:
                answers = [self._answer(case, request, fresh) for case, _, request in batch]
                fresh.release()
            for (case, steps, _), answer in zip(batch, answers, strict=True):
                self._advance(case, steps, answer)
            self._serve_batches()

    def _replayer(self, job: Job) -> Replayer:
        return self._turns.add(Replayer(job, self._scratch, self._deadline, self._seconds_to_start))

    def _advance(self, case: Investigation, steps: Steps, answer: Replay | ReplayError | None) -> None:
        """Goes on until the investigation ends, or has to wait for others."""
        try:
            while True:
                if answer is None:
                    request = next(steps)
                else:
                    request = steps.throw(answer) if isinstance(answer, ReplayError) else steps.send(answer)
                if request.from_import:
                    self._waiting[request.input_index, bool(request.shadow)].append((case, steps, request))
                    return
                replayer = self._shadow if request.shadow else self._plain
                if request.batched or (self._turns.must_wait(replayer) and not request.bisect):
                    stage = 3 if request.restores else 2 if request.shadow else int(request.input_index == 0)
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

    def _answer(self, case: Investigation, request: ReplayRequest, replayer: Replayer) -> Replay | ReplayError:
        spent = case.seconds

        def ask() -> Replay | ReplayError:
            case.seconds = spent  # A try that another process got in the way of is not the test's to pay for.
            try:
                return self._replay(case, request, replayer)
            except ReplayError as error:
                return error

        try:
            if not request.restores:
                self._time_left(case)
        except OutOfBudgetError as error:
            return error
        return self._turns.answer(replayer, ask)

    def _replay(self, case: Investigation, request: ReplayRequest, replayer: Replayer) -> Replay:
        if request.restores:
            replayer.wait_until_ready(_SECONDS_TO_RESTART)
            return replayer.replay(replace(request, seconds=3 * case.test.seconds), "diagnose-test-seconds")
        replayer.wait_until_ready()
        seconds, setting = self._time_left(case)
        began = time.monotonic()
        try:
            return replayer.replay(replace(request, seconds=seconds), setting)
        finally:
            case.seconds += time.monotonic() - began

    def _time_left(self, case: Investigation) -> tuple[float, str]:
        seconds, setting = min(
            (self._deadline - time.monotonic(), "diagnose-seconds"),
            (self._settings.diagnose_test_seconds - case.seconds, "diagnose-test-seconds"),
        )
        if seconds <= 0:
            raise out_of_time(setting)
        return seconds, setting
