"""What `tolbot run --against` adds to a run, each pair measured in turn in one run.

python benchmarks/against.py                       # a small transformer: passing, with a bug, and with a refactor
python benchmarks/against.py REV -- PYTEST_ARGS    # the failing suite in the working directory
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from overhead import ROUNDS, TOLBOT, Seconds, project, timed

MODEL = """
import torch
import torch.nn.functional as F

def forward(x, weights):
    for qkv, up, down in weights:
        q, k, v = (F.layer_norm(x, x.shape[-1:], eps={eps}) @ qkv).chunk(3, -1)
        x = x + ({scores}).softmax(-1) @ v
        x = x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ up) @ down
    return x
"""
BASE = {"eps": "1e-5", "scores": "q @ k.mT / 256**0.5 * 0.7"}
CHANGES = {
    "a passing suite": {"eps": "0.00001"},
    "a bug": {"eps": "1e-3"},
    "a refactor": {"scores": "(q * (0.7 / 256**0.5)) @ k.mT"},
}
TEST = """
import os, pytest, torch
from model import forward

@pytest.mark.parametrize("tokens", [16, 32, 64, 128])
def test_model(tokens):
    shapes = (256, 768), (256, 1024), (1024, 256)
    weights = [[torch.randn(shape) / shape[0] ** 0.5 for shape in shapes] for _ in range(4)]
    out = forward(torch.randn(tokens, 256), weights)
    if not os.path.exists(f"{tokens}.pt"):
        torch.save(out, f"{tokens}.pt")
    torch.testing.assert_close(out, torch.load(f"{tokens}.pt"), atol=1e-7, rtol=0)
"""


def run_command(out: Path, args: list[str], *options: str) -> list[str]:
    return [*TOLBOT, "run", "--device", "cpu", "--out", str(out / "results.json"), *options, "--", *args]


def compare(name: str, folder: Path, out: Path, revision: str, args: list[str], exit_code: int) -> None:
    """Prints the time of the whole run, and of diagnosis alone, as multiples of those without `--against`."""
    variants = ("--no-diagnose",), (), ("--against", revision)
    rounds = [
        [timed(run_command(out, args, *options), folder, exit_code) for options in variants[::step]][::step]
        for step in ((-1) ** turn for turn in range(ROUNDS + 1))
    ][1:]
    for index, clock in enumerate(Seconds._fields):
        suite, plain, against = ([times[part][index] for times in rounds] for part in range(3))
        whole = statistics.median(b / a for a, b in zip(plain, against, strict=True))
        line = f"{name}, {clock} time: {statistics.median(plain):.1f} s, and with --against {whole:.2f}×"
        diagnosis = ((b - s) / (a - s) for s, a, b in zip(suite, plain, against, strict=True))
        print(f"{line}; diagnosis alone {statistics.median(diagnosis):.2f}×" if exit_code else line)


def built_in() -> None:
    with project(TEST) as folder:
        (folder / "model.py").write_text(MODEL.format(**BASE))
        timed(run_command(folder, []), folder)
        author = "-c", "user.name=tolbot", "-c", "user.email=tolbot@example.com"
        for command in (("init", "-q"), ("add", "model.py", "test_it.py"), (*author, "commit", "-qm", "Base")):
            subprocess.run(["git", *command], cwd=folder, check=True)
        for index, (name, change) in enumerate(CHANGES.items()):
            (folder / "model.py").write_text(MODEL.format(**BASE | change))
            compare(name, folder, folder, "HEAD", [], exit_code=min(index, 1))


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if sys.argv[1:]:
        with project("") as scratch:
            compare("suite", Path.cwd(), scratch, sys.argv[1], sys.argv[3:], exit_code=1)
    else:
        built_in()
