"""Measures a suite into a results file, once or twice."""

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

    def on_news(tests: list[TestResult]) -> None:
        nonlocal failed
        if first.machine and first.root and results.run.machine is None:
            way = Path(os.path.relpath(first.root.resolve(), project.resolve()))
            results.run.root = "/".join(way.parts)
            results.run.machine = first.machine
            results.run.target = results.run.target or default_target(results)
            save_results(out, results)
        append_results(out, tests)
        results.tests += tests
        failed += sum(test.outcome == "failed" for test in tests)
        _show(update, first, f"({failed} failed)" if failed else "")

    with progress("Testing") as update:
        first.run(on_news)
    order = {test: index for index, test in enumerate(first.planned)}
    results.tests = sorted(first.tests.values(), key=lambda test: order.get(test.id, -1))
    if collection := first.collection:
        code = hashlib.sha256(collection.code.encode() + edits).hexdigest()[:16]
        results.collection = replace(collection, code=code, unopened=len(first.tests.keys() - first.planned.keys()))
    results.problem = first.problem or _unused_device(job, first)
    if results.run.twice:
        # A second process, since a second call in the first would see what the test did to shared inputs.
        second = Supervisor(job, scratch, log, timeout)
        with progress("Testing again") as update:
            second.run(lambda _: _show(update, second, ""))
        for test in results.tests:
            test.unrepeatable = test.unrepeatable or difference(test, second.tests.get(test.id))
    return first.seconds_to_start


def difference(one: TestResult, other: TestResult | None) -> str | None:
    """How two runs of a test differ, if they do in any bit."""
    if other is None or one.outcome != other.outcome:
        return (
            f"The test {one.outcome} in one run, and {other.outcome if other else 'was missing'} in an identical one."
        )
    theirs = {check.key: check.digests for check in other.checks}
    for check in one.checks:
        if theirs.pop(check.key, ()) != check.digests:
            return f"The operands of {check.name} differ between two identical runs."
    return "Two identical runs made different comparisons." if theirs else None


def tolerances_by_test(runs: Iterable[Results]) -> dict[str, list[Tolerance]]:
    """Those with an `rtol`, for which a check's figures must be worked out while its operands exist."""
    found: dict[str, dict[Tolerance, None]] = defaultdict(dict)
    for test in (test for run in runs for test in run.tests):
        found[test.id].update((check.tolerance, None) for check in test.checks if check.tolerance.rtol)
    return {test: list(tolerances) for test, tolerances in found.items() if tolerances}


def default_target(results: Results) -> str:
    machine, mode = results.run.machine, results.run.mode
    name = "unknown" if machine is None else "cpu" if machine.device == "cpu" else machine.chip
    return name if mode == "strict" else f"{name}-{mode}"


def current_commit() -> str | None:
    return _git("rev-parse", "HEAD").decode().strip() or None


def _uncommitted_edits() -> bytes:
    """Only to source files, since a run may itself rewrite a tracked report or data file."""
    return _git("diff-index", "--patch", "--full-index", "HEAD", "--", *_SOURCES)


def _git(*args: str) -> bytes:
    try:
        return subprocess.run(["git", *args], capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def _show(update: Update, supervisor: Supervisor, remark: str) -> None:
    total = len(supervisor.planned)
    update(min(len(supervisor.tests), total), total, remark)


def _unused_device(job: Job, supervisor: Supervisor) -> str | None:
    ran = any(test.outcome in ("passed", "failed") for test in supervisor.tests.values())
    if job.device in ("auto", "cpu") or supervisor.used_device or not ran or job.shard != (1, 1):
        return None
    return (
        f"No test made a tensor on {job.device}. Pass the suite's own device option after `--`, "
        "or have it read TOLBOT_DEVICE."
    )
