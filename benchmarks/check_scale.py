"""CPU time and peak memory of `tolbot check` on 200,000 checks and 5,000 entries, and on ten times that.

python benchmarks/check_scale.py [SCALE...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tolbot.model.causes import Cause
from tolbot.model.checks import Check
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.results import Failure, Machine, Results, Run, TestResult
from tolbot.model.results_file import append_results, save_results
from tolbot.model.stats import Point, Stats
from tolbot.model.tolerances import Tolerances
from tolbot.model.tolerances_file import dump_tolerances

TESTS, CHECKS_IN_A_TEST, ENTRIES, PARAMETERS = 50_000, 4, 5_000, 5
CODE = Tolerance(1e-5, 1.3e-6)


def function(test: int) -> str:
    return f"tests/ops/test_module_{test // 500}.py::TestOperators::test_operator_{test // PARAMETERS}"


def make_check(index: int, fails: bool) -> Check:
    error = 3e-3 if fails else 2e-6
    point = Point((3, 17), 1.5 + error, 1.5)
    stats = Stats(
        shape=(32, 64),
        total=2048,
        mismatched=40 * fails,
        max_abs=error,
        max_rel=error / 1.5,
        rmse=error / 5,
        expected_rms=1.0123456,
        expected_max=3.9876543,
        abs_at=point,
        rel_at=point,
        needs=[(CODE.rtol, error - 1.5 * CODE.rtol)],
    )
    diagnosis = Diagnosis(
        cause=Cause.ROUNDING, explanation="Rounding.", against=CODE, proposed=Tolerance(5e-3, CODE.rtol), confirmed=True
    )
    return Check(
        name=f"assert_close(actual[{index}], expected[{index}])",
        comparator="assert_close",
        file="tests/ops/test_module.py",
        line=100 + index,
        dtype="float32",
        device="cuda",
        mode="strict",
        passed=not fails,
        tolerance=CODE,
        origin="code",
        stats=stats,
        diagnosis=diagnosis if fails else None,
    )


def make_test(index: int) -> TestResult:
    """One test in a hundred fails."""
    fails = index % 100 == 1
    return TestResult(
        id=f"{function(index)}[cuda-{index % PARAMETERS}]",
        outcome="failed" if fails else "passed",
        checks=[make_check(n, fails and n == 0) for n in range(CHECKS_IN_A_TEST)],
        failure=Failure(kind="check", message="Tensor-likes are not close!", finished=True) if fails else None,
    )


def make_entry(index: int) -> Entry:
    """Half of the entries are patterns, and half of those start with a star."""
    test = function(index * TESTS // ENTRIES) + ("[*]" if index % 2 else "[cuda-0]")
    if index % 4 == 3:
        test = f"*::{test.rpartition('::')[2]}"
    evidence = {"mismatched": 40, "total": 2048, "max_abs": 5e-5, "inputs": 16, "torch": "2.13.0"}
    return Entry(test=test, device="cuda", atol=1e-4, rtol=1e-5, replaces=CODE.fields(), reason="x", evidence=evidence)


def write_project(folder: Path, scale: int) -> None:
    run = Run(target="a100", mode="strict", machine=Machine(device="cuda", chip="a100", name="A100", torch="2.13.0"))
    save_results(folder / "results.json", Results(complete=True, run=run, tests=[]))
    for start in range(0, TESTS * scale, 1000):
        append_results(folder / "results.json", map(make_test, range(start, start + 1000)))
    (folder / "tolerances.json").write_bytes(dump_tolerances(Tolerances(map(make_entry, range(ENTRIES * scale)))))


def measure(folder: Path, *options: str) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    command = [sys.executable, "-m", "tolbot", "check", "results.json", "--format", "json", *options]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit("tolbot check failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    print(f"{'checks':>10} {'entries':>8} {'base':>5} {'CPU s':>7} {'MB':>6} {'µs a check':>11}")
    for scale in map(int, sys.argv[1:] or ["1", "10"]):
        with tempfile.TemporaryDirectory() as name:
            write_project(Path(name), scale)
            checks = TESTS * CHECKS_IN_A_TEST * scale
            with_base = ("--base", "results.json", "--base-tolerances", "tolerances.json")
            for options in ((), with_base) if scale == 1 else ((),):
                seconds, megabytes = measure(Path(name), *options)
                figures = f"{seconds:7.1f} {megabytes:6.0f} {seconds / checks * 1e6:11.1f}"
                print(f"{checks:10,} {ENTRIES * scale:8,} {'yes' if options else 'no':>5} {figures}", flush=True)


if __name__ == "__main__":
    main()
