"""Runs a suite, once or twice, and writes its measurements to a results file."""

import hashlib
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from tolbot.model.entries import Tolerance
from tolbot.model.results import Results, TestResult
from tolbot.model.results_file import append_results, save_results
from tolbot.protocol.job import Job
from tolbot.run.progress import Update, progress
from tolbot.run.supervisor import Supervisor

_SOURCES = [f":/*.{ending}" for ending in ("py", "pyx", "c", "cc", "cpp", "cu", "cuh", "h", "hpp")]


def measure_suite(
    job: Job, results: Results, project: Path, out: Path, scratch: Path, log: Path, timeout: float
) -> float:
    """Fills `results` in, and keeps `out` up to date as tests end. Returns the seconds that pytest took to start."""
    first = Supervisor(job, scratch, log, timeout)
    failed, edits = 0, _uncommitted_edits()

    def on_results(tests: list[TestResult]) -> None:
        nonlocal failed
        if first.machine and first.root and results.run.machine is None:
            relative_root = Path(os.path.relpath(first.root.resolve(), project.resolve()))
            results.run.root = "/".join(relative_root.parts)
            results.run.machine = first.machine
            results.run.target = results.run.target or default_target(results)
            save_results(out, results)
        append_results(out, tests)
        results.tests += tests
        failed += sum(test.outcome == "failed" for test in tests)
        _show(update, first, f"({failed} failed)" if failed else "")

    with progress("Testing") as update:
        first.run(on_results)
    order = {test: index for index, test in enumerate(first.planned)}
    results.tests = sorted(first.tests.values(), key=lambda test: order.get(test.id, -1))
    if collection := first.collection:
        code = hashlib.sha256(collection.code.encode() + edits).hexdigest()[:16]
        results.collection = replace(collection, code=code, unopened=len(first.tests.keys() - first.planned.keys()))
    results.problem = first.problem or _unused_device(job, first)
    # A score may differ from run to run, and can take an hour to measure.
    repeated = [test for test in results.tests if not (test.checks and all(check.scores for check in test.checks))]
    if results.run.twice and repeated:
        if len(repeated) < len(results.tests):
            job = replace(
                job, remaining={test.id: first.planned[test.id] for test in repeated if test.id in first.planned}
            )
        # A second process, since a second call in the first would see what the test did to shared inputs.
        second = Supervisor(replace(job, is_second_pass=True), scratch, log, timeout)
        with progress("Testing again") as update:
            second.run(lambda _: _show(update, second, ""))
        for test in repeated:
            test.unrepeatable = test.unrepeatable or _describe_difference(test, second.tests.get(test.id))
    return first.seconds_to_start


def _describe_difference(test: TestResult, again: TestResult | None) -> str | None:
    """Says how two runs of a test differ. Returns None if they match bit for bit."""
    missed_a_score = test.only_misses_scores or (again is not None and again.only_misses_scores)
    if again is None or (test.outcome != again.outcome and not missed_a_score):
        return (
            f"The test {test.outcome} in one run, and {again.outcome if again else 'was missing'} in an identical one."
        )
    theirs = {check.key: check.digests for check in again.checks}
    for check in test.checks:
        if theirs.pop(check.key, check.digests if missed_a_score else ()) != check.digests:
            return f"The operands of {check.name} differ between two identical runs."
    return "Two identical runs made different comparisons." if theirs and not missed_a_score else None


def tolerances_by_test(runs: Iterable[Results]) -> dict[str, list[Tolerance]]:
    """Returns each test's tolerances that have an `rtol`.

    Judging a check against one of those takes statistics that must be computed while its operands exist.
    """
    found: dict[str, dict[Tolerance, None]] = defaultdict(dict)
    for test in (test for run in runs for test in run.tests):
        found[test.id].update((check.tolerance, None) for check in test.checks if check.tolerance.rtol)
    return {test: list(tolerances) for test, tolerances in found.items() if tolerances}


def default_target(results: Results) -> str:
    """Returns a target's name for a run that was given none: the chip or `cpu`, then any mode other than strict."""
    machine, mode = results.run.machine, results.run.mode
    name = "unknown" if machine is None else "cpu" if machine.device == "cpu" else machine.chip
    return name if mode == "strict" else f"{name}-{mode}"


def current_commit() -> str | None:
    return _git("rev-parse", "HEAD").decode().strip() or None


def _uncommitted_edits() -> bytes:
    """Returns the diff against HEAD, of source files only: a run may itself rewrite a tracked report or data file."""
    return _git("diff-index", "--patch", "--full-index", "HEAD", "--", *_SOURCES)


def _git(*args: str) -> bytes:
    """Returns a git command's output, or nothing if it fails."""
    try:
        return subprocess.run(["git", *args], capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def _show(update: Update, supervisor: Supervisor, remark: str) -> None:
    total = len(supervisor.planned)
    update(min(len(supervisor.tests), total), total, remark)


def _unused_device(job: Job, supervisor: Supervisor) -> str | None:
    """Returns a message if an unsharded run asked for an accelerator and no test used it."""
    ran = any(test.outcome in ("passed", "failed") for test in supervisor.tests.values())
    if job.device in ("auto", "cpu") or supervisor.used_device or not ran or job.shard != (1, 1):
        return None
    return (
        f"No test made a tensor on {job.device}. Pass the suite's own device option after `--`, "
        "or have it read TOLBOT_DEVICE."
    )
