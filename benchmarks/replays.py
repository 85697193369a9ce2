"""What diagnosing 60 rounding failures of 512×512 matmuls costs, in CPU time, beside plain pytest in the same run.

python benchmarks/replays.py
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tolbot.model.results_file import load_results

SUITE = """
import pytest, torch

@pytest.mark.parametrize("case", range(60))
def test_matmul(case):
    a, b = torch.randn(512, 512), torch.randn(512, 512)
    torch.testing.assert_close(a @ b, (a.double() @ b.double()).float(), atol=1e-6, rtol=0)
"""
# The CPU time of set-up, call and teardown, without the wording of the failure.
CONFTEST = """
import time, pytest

spent = 0.0

@pytest.hookimpl(wrapper=True)
def timed():
    global spent
    start = time.process_time()
    try:
        return (yield)
    finally:
        spent += time.process_time() - start

pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = timed

def pytest_sessionfinish():
    open("spent", "w").write(str(spent))
"""


def cpu_seconds(folder: Path, *args: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-m", *args], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != 1:
        sys.exit(f"{' '.join(args)}: exit {done.returncode}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {"pytest.ini": "", "conftest.py": CONFTEST, "test_it.py": SUITE}.items():
            (folder / file).write_text(text)
        plain = cpu_seconds(folder, "pytest")
        own = float((folder / "spent").read_text())
        whole = cpu_seconds(folder, "tolbot", "run", "--device", "cpu")
        found = [test.checks[0].diagnosis for test in load_results(folder / "tolbot-results.json").tests]
    confirmed = [one for one in found if one and one.confirmed]
    inputs = sum(one.inputs + one.confirmations for one in confirmed) / max(len(confirmed), 1)
    print(f"the tests {own:.2f} s, pytest {plain:.1f} s, tolbot run {whole:.1f} s")
    print(f"{whole / own:.0f}× the tests, {whole / plain:.1f}× pytest")
    print(f"{len(confirmed)} of {len(found)} confirmed, on {inputs:.1f} inputs each")


if __name__ == "__main__":
    main()
