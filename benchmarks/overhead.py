"""What `tolbot run` costs beside plain pytest, each pair measured in turn in one run.

python benchmarks/overhead.py [suite] [loop] [large] [diagnosis] [start]
python benchmarks/overhead.py suite -- PYTEST_ARGS    # the suite in the working directory
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tolbot.model.results_file import load_results

PYTEST = [sys.executable, "-m", "pytest", "-q"]
TOLBOT = [sys.executable, "-m", "tolbot"]
ROUNDS = int(os.environ.get("ROUNDS", 10))
SUITE = """
import pytest, torch
import torch.nn.functional as F

@pytest.mark.parametrize("case", range(1000))
def test_block(case):
    x, w = torch.randn(8, 128, 256), torch.randn(256, 256) / 16
    out, expected = F.gelu(x @ w).mean(0), F.gelu(x.double() @ w.double()).mean(0).float()
    torch.testing.assert_close(out, expected)
    assert torch.allclose(out.sum(-1), expected.sum(-1), atol=1e-3)
"""
LOOP = """
import torch

def test_loop():
    for _ in range(100_000):
        x = torch.randn(16)
        out, expected = x * 3 / 3, x
        {}
"""
CHECKS = (
    "torch.testing.assert_close(out, expected)",
    "assert torch.allclose(out, expected)",
    "assert (out - expected).abs().max() < 1e-5",
)
LARGE = """
import resource, time, torch

def test_large():
    expected = torch.rand(100_000_000)
    actual = expected + 1e-6
    torch.testing.assert_close(actual[:9], expected[:9])
    start = time.perf_counter()
    torch.testing.assert_close(actual, expected)
    seconds = time.perf_counter() - start
    open("figures", "w").write(f"{seconds} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}")
"""
FAILING = """
import os, pytest, torch
import torch.nn.functional as F

ATOL = float(os.environ.get("ATOL", 1e-6))

def block(x, w):
    return F.layer_norm(F.gelu(x @ w) @ w.T + x, x.shape[-1:])

@pytest.mark.parametrize("size", [32, 33, 128, 512])
@pytest.mark.parametrize("scale", [1.0, 1.05], ids=["rounding", "bug"])
def test_block(scale, size):
    x, w = torch.randn(size, size), torch.randn(size, size) / size**0.5
    torch.testing.assert_close(block(x, w) * scale, block(x.double(), w.double()).float(), atol=ATOL / 100, rtol=0)
"""


@contextmanager
def project(test: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()
        Path(folder, "test_it.py").write_text(test)
        yield Path(folder)


def cpu_seconds() -> float:
    """Of the processes that have ended, and of theirs."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Seconds(NamedTuple):
    wall: float
    cpu: float


def timed(command: list[str], folder: Path, expected: int = 0, **variables: str) -> Seconds:
    wall, cpu = time.perf_counter(), cpu_seconds()
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode != expected:
        sys.exit(f"{' '.join(command)}: exit {done.returncode}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return Seconds(time.perf_counter() - wall, cpu_seconds() - cpu)


def run_command(out: Path, *args: str) -> list[str]:
    return [*TOLBOT, "run", "--device", "cpu", "--out", str(out / "results.json"), "--", "-q", *args]


def in_turn(commands: Sequence[list[str]], folder: Path, swapped: bool) -> list[Seconds]:
    """The times in the order given. Swapping who goes first cancels a drift in the machine's speed."""
    step = -1 if swapped else 1
    return [timed(command, folder) for command in commands[::step]][::step]


def compare(name: str, test: str, args: list[str]) -> None:
    with project(test) as scratch:
        folder = Path.cwd() if args else scratch
        commands = [*PYTEST, *args], run_command(scratch, *args)
        rounds = [in_turn(commands, folder, swapped=turn % 2 == 1) for turn in range(ROUNDS + 1)][1:]
    for index, clock in enumerate(Seconds._fields):
        ratios = sorted(ours[index] / plain[index] for plain, ours in rounds)
        seconds, spread = statistics.median(plain[index] for plain, _ in rounds), f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
        print(f"{name}, {clock} time: pytest {seconds:.1f} s, tolbot {statistics.median(ratios):.3f}× ({spread})")


def suite(args: list[str]) -> None:
    compare("suite", SUITE, args)


def loop(_: list[str]) -> None:
    for check in CHECKS:
        compare(check, LOOP.format(check), [])


def large(_: list[str]) -> None:
    def figures(command: list[str], folder: Path) -> list[float]:
        timed(command, folder)
        return [float(word) for word in (folder / "figures").read_text().split()]

    with project(LARGE) as folder:
        rounds = [(figures(PYTEST, folder), figures(run_command(folder), folder)) for _ in range(3)]
    ratio = statistics.median(ours[0] / plain[0] for plain, ours in rounds)
    extra = statistics.median(ours[1] - plain[1] for plain, ours in rounds)
    print(f"large: assert_close {rounds[0][0][0]:.2f} s, tolbot {ratio:.2f}× and {extra:+.0f} MB")


def diagnosis(_: list[str]) -> None:
    """Against each test's time when it passes, since pytest takes long to word a failure. Size 32 only warms up."""
    with project(FAILING) as folder:
        timed(run_command(folder), folder, ATOL="1000")
        own = {test.id: test.seconds for test in load_results(folder / "results.json").tests}
        timed(run_command(folder), folder, expected=1)
        for test in load_results(folder / "results.json").tests:
            if (found := test.checks[0].diagnosis) and "32" not in test.id:
                name, seconds = test.id.partition("::")[2], own[test.id]
                print(f"diagnosis: {name} {seconds * 1000:.1f} ms, {found.cause} in {found.seconds / seconds:.0f}×")


def start(_: list[str]) -> None:
    with project("import torch\ndef test_a(): assert torch.allclose(torch.ones(1), torch.ones(1))") as folder:
        timed(run_command(folder), folder)
        (folder / "tolerances.json").write_text('{"tolbot": 1, "entries": []}')
        (folder / "ci.log").write_text("1 passed in 0.1s\n")
        for args in ("--help", "check results.json", "apply results.json", "audit results.json", "triage ci.log"):
            seconds = statistics.median(timed([*TOLBOT, *args.split()], folder).cpu for _ in range(ROUNDS))
            print(f"start: tolbot {args} {seconds:.2f} s")


if __name__ == "__main__":
    # An installed package has its bytecode. A checkout gets it in the first round, which is not counted.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parts = {function.__name__: function for function in (suite, loop, large, diagnosis, start)}
    for part in words[:split] or parts:
        parts[part](words[split + 1 :])
