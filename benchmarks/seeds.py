"""What `tolbot run --seeds N` costs for each input, as a ratio to one run of the test, all measured in one run.

python benchmarks/seeds.py [N]
"""

import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

# Each test notes when it starts. So the time of an input covers its fixtures, its checks and all that tolbot adds.
SUITE = """
import os, time, pytest, torch
import torch.nn.functional as F
from torch.testing import assert_close

@pytest.fixture(autouse=True)
def noted(request):
    with open("starts.txt", "a") as file:
        print(request.node.originalname, time.perf_counter(), file=file)

pytestmark = pytest.mark.parametrize("repeat", range(int(os.environ["REPEATS"])))

def block(size):
    x, w = torch.randn(size, size), torch.randn(size, size) / size**0.5
    assert_close(F.gelu(x @ w), F.gelu(x.double() @ w.double()).float())

def test_matmul_16(repeat): block(16)
def test_matmul_256(repeat): block(256)
def test_matmul_1024(repeat): block(1024)

def test_no_random_numbers(repeat):
    assert_close(torch.arange(9.0) * 2, torch.arange(9.0) + torch.arange(9.0))

def test_rare_bug(repeat):
    x = torch.randn(200) * 5.4
    assert_close(torch.log1p(torch.exp(x.clamp(max=19))), F.softplus(x), atol=1e-4, rtol=1e-5)

def rounding(atol):
    x, w = torch.randn(8, 256), torch.randn(256, 8)
    assert_close(x @ w, (x.double() @ w.double()).float(), atol=atol, rtol=0)

def test_rare_rounding(repeat): rounding(2.4e-5)
def test_constant_rounding(repeat): rounding(1e-6)
"""


def starts(folder: Path, repeats: int, *command: str) -> dict[str, list[float]]:
    """Runs a command on the suite, and returns the times at which each test started."""
    log = folder / "starts.txt"
    log.unlink(missing_ok=True)
    subprocess.run(["env", f"REPEATS={repeats}", sys.executable, "-m", *command], cwd=folder, capture_output=True)
    found = defaultdict(list)
    for line in log.read_text().splitlines():
        name, seconds = line.split()
        found[name].append(float(seconds))
    return found


def period(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def main(n: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "pytest.ini").write_text("[pytest]\n")
        (folder / "test_it.py").write_text(SUITE)
        plain = starts(folder, n, "pytest", "-k", "matmul")
        run = starts(folder, n, "tolbot", "run", "--", "-k", "matmul")
        seeds = starts(folder, 1, "tolbot", "run", "--seeds", str(n))
    print(f"{'test':24} {'runs / N':>8} {'pytest, ms':>11} {'input / pytest':>15} {'input / tolbot run':>19}")
    for test, times in seeds.items():
        line = f"{test:24} {len(times) / n:8.2f}"
        if test in plain:
            each, alone = period(times), period(plain[test])
            line += f" {alone * 1e3:11.1f} {each / alone:15.2f} {each / period(run[test]):19.2f}"
        print(line)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
