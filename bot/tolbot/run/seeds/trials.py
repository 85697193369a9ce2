"""Serves the surveys of a run's tests from one replay process."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from tolbot.model.results import Results
from tolbot.protocol.job import Job
from tolbot.protocol.replays import Replay, ReplayError
from tolbot.protocol.trials import TrialRequest
from tolbot.run.progress import progress
from tolbot.run.replayer import Replayer
from tolbot.run.seeds.investigation import WorstInputs
from tolbot.run.seeds.outcome import store
from tolbot.run.seeds.survey import Survey
from tolbot.run.supervisor import SECONDS_TO_START

Steps = Generator[TrialRequest, Replay, None]


@contextmanager
def trying_other_inputs(results: Results, job: Job, scratch: Path, timeout: float) -> Iterator[list[WorstInputs]]:
    """Tries the tests on the inputs that the run asks for, each within `timeout`, and yields what is to be diagnosed.

    `results` change only when the context ends. Inside it, each test is diagnosed on its own input as in any run.
    """
    surveys = _survey(results, job, scratch, timeout)
    flaky = {survey: WorstInputs(survey) for survey in surveys if survey.failing}
    try:
        yield list(flaky.values())
    finally:
        for survey in surveys:
            store(survey, flaky[survey].checks if survey in flaky else {})


def _survey(results: Results, job: Job, scratch: Path, timeout: float) -> list[Survey]:
    if not (results.run.seeds or results.run.input_index):
        return []
    surveys = [Survey(test, results.run.other_inputs) for test in results.tests]
    if needed := [survey for survey in surveys if survey.input_indices and survey.is_needed]:
        job = replace(job, shard=(1, 1), only=[survey.test.id for survey in needed])
        with closing(Replayer(job, scratch, math.inf, max(timeout, SECONDS_TO_START))) as replayer:
            try:
                _serve(needed, replayer, timeout)
            except ReplayError as error:
                results.problem = results.problem or f"The tests could not be tried on other inputs: {error}."
            replayer.release()
    return surveys


def _serve(surveys: Sequence[Survey], replayer: Replayer, timeout: float) -> None:
    """Runs each survey to its end. Tests whose shared fixtures are drawn take each input together, the own one last."""
    batches: dict[float, list[tuple[Steps, TrialRequest]]] = defaultdict(list)
    done = 0

    def advance(steps: Steps, request: TrialRequest) -> None:
        nonlocal done
        try:
            while True:
                replayer.wait_until_ready()
                try:
                    replay = replayer.replay(replace(request, seconds=timeout), "timeout")
                except ReplayError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(replay)
                if request.batched:
                    batches[request.input_index or math.inf].append((steps, request))
                    return
        except StopIteration:
            done += 1
            update(done, len(surveys), "")

    with progress("Trying other inputs") as update:
        for survey in surveys:
            advance(steps := survey.steps(), next(steps))
        while batches:
            for steps, request in batches.pop(min(batches)):
                advance(steps, request)
