"""Finds the targets, shards and runs that should have reported and did not. A missing result is never a pass."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from tolbot.judge.core.failures import sentence
from tolbot.judge.coverage.shard_consistency import why_mixed
from tolbot.model.findings import Finding, finding_id
from tolbot.model.reasons import Reason
from tolbot.model.results import Results


def by_target(runs: Iterable[Results]) -> dict[str, list[Results]]:
    grouped: dict[str, list[Results]] = defaultdict(list)
    for results in runs:
        grouped[results.run.target].append(results)
    return dict(grouped)


def absent_shards(runs: Sequence[Results]) -> list[tuple[int, int]]:
    """Returns `(index, count)` for each shard of one target that sent no results."""
    seen = {results.run.shard for results in runs}
    counts = sorted({count for _, count in seen})
    return [(index, count) for count in counts for index in range(1, count + 1) if (index, count) not in seen]


def is_fully_reported(runs: Sequence[Results]) -> bool:
    """Returns whether every shard of one target reported, finished without a problem, and is part of the same run."""
    finished = all(results.complete and not results.problem for results in runs)
    return finished and not absent_shards(runs) and not why_mixed(runs)


def missing_finding(reason: Reason, target: str | None, what: object, message: str) -> Finding:
    """Returns a finding about absent results. `what` makes its ID differ from the target's other such findings."""
    name = finding_id(reason.cause, target, what)
    return Finding(id=name, test=None, target=target, cause=reason.cause, reasons=[reason], message=message)


def unfinished(runs: Iterable[Results]) -> Iterator[Finding]:
    """Yields a finding for each run or shard that stopped early or reported a problem."""
    for results in runs:
        if results.problem or not results.complete:
            index, count = shard = results.run.shard
            name = f"Shard {index}/{count}" if count > 1 else "The run"
            why = f": {sentence(results.problem)}" if results.problem else ". It was stopped early; run it again."
            yield missing_finding(
                Reason.INCOMPLETE_RUN, results.run.target, ("incomplete", shard), f"{name} is incomplete{why}"
            )


def mixed(runs: Iterable[Results]) -> Iterator[Finding]:
    """Yields a finding for each target whose results files don't add up to one run."""
    for target, target_runs in by_target(runs).items():
        if why := why_mixed(target_runs):
            yield missing_finding(Reason.MIXED_RESULTS, target, "mixed", why)


def unreported(runs: Sequence[Results], targets: Collection[str]) -> Iterator[Finding]:
    """Yields a finding for each of `targets`, and for each shard, that sent no results."""
    grouped = by_target(runs)
    if not runs and not targets:
        yield missing_finding(Reason.NO_RESULTS, None, "results", "There are no results to judge.")
    for target in sorted(set(targets) - grouped.keys()):
        yield missing_finding(
            Reason.NO_RESULTS, target, "target", "This target sent no results. Check its runner, then run it again."
        )
    for target, target_runs in grouped.items():
        for index, count in absent_shards(target_runs):
            yield missing_finding(
                Reason.NO_RESULTS,
                target,
                ("shard", index, count),
                f"Shard {index}/{count} sent no results. Run it again.",
            )


def unmeasured(runs: Sequence[Results]) -> Iterator[Finding]:
    """Yields a finding for each target that reported in full, but has no check and no failure."""
    for target, target_runs in by_target(runs).items():
        tests = [test for results in target_runs for test in results.tests]
        if is_fully_reported(target_runs) and not any(test.checks or test.outcome == "failed" for test in tests):
            yield missing_finding(
                Reason.NOTHING_MEASURED, target, "checks", _why_unmeasured({test.outcome for test in tests})
            )


def _why_unmeasured(outcomes: Collection[str]) -> str:
    if "passed" in outcomes:
        return "No check was seen, so nothing was measured. Check pytest's arguments, and `helpers` in [tool.tolbot]."
    if "skipped" in outcomes:
        return "No test ran: all were skipped or expected to fail, so nothing was measured. `pytest -rsx` says why."
    return "No test ran, so nothing was measured. Check pytest's arguments."
