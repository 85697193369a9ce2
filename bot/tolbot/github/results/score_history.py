"""Gathers the history of a target's scores for a new run of a branch, from the runs before it."""

from itertools import islice

from msgspec.structs import replace

from tolbot.github.results.base import NEAREST_RUNS, BaseBranch
from tolbot.judge.coverage.coverage import is_fully_reported
from tolbot.judge.scores.history import Histories, carried_by, listed, with_values_of
from tolbot.model.results import Results

# How many runs may have been under way at once.
_MOST_RUNS = 12


def latest_history(branch: BaseBranch, commit: str, target: str) -> Results | None:
    """Returns results that hold only the history, or None if the target has no scores.

    It starts from the newest run that carries a history. That lacks the values of the runs that were still under way
    when it began, so this goes on back until it meets a run whose values it has.
    """
    histories: Histories = {}
    unrecorded: list[Results] = []
    for count, runs in enumerate(islice(branch.earlier_results(commit, target), _MOST_RUNS), 1):
        if any(value.commit == runs[0].run.commit for history in listed(histories) for value in history.values):
            break
        histories, unrecorded = histories or carried_by(runs), runs + unrecorded
        is_green = is_fully_reported(runs) and all(test.outcome != "failed" for run in runs for test in run.tests)
        if (is_green or count == NEAREST_RUNS) and not with_values_of(histories, unrecorded):
            break
    if not (histories := with_values_of(histories, unrecorded)):
        return None
    run = replace(unrecorded[-1].run, shard=(1, 1))
    return Results(complete=True, run=run, history=listed(histories), tests=[])
